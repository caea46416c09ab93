FROM python:3.12-bookworm AS build
COPY . /source
RUN python -m venv /opt/elinvar && /opt/elinvar/bin/pip install --no-cache-dir /source

FROM python:3.12-slim-bookworm
COPY --from=build /opt/elinvar /opt/elinvar
RUN useradd --create-home elinvar && install -d -o elinvar /models
USER elinvar
ENV PATH=/opt/elinvar/bin:$PATH HF_HOME=/models ELINVAR_HOST=0.0.0.0
EXPOSE 8000 8001
ENTRYPOINT ["elinvar", "serve"]
