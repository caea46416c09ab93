from elinvar.cli.main import main

main()
