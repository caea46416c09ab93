import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.List;

/** Posts a body with the default client, which offers h2c: sized, chunked, and after asking. Prints each reply. */
class JavaClient {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();
        var body = arguments[1].getBytes();
        var sized = BodyPublishers.ofByteArray(body);
        var chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body));
        for (var asks : List.of(false, true)) {
            for (var publisher : List.of(sized, chunked)) {
                var request = HttpRequest.newBuilder(URI.create(arguments[0])).expectContinue(asks).POST(publisher);
                System.out.write(client.send(request.build(), BodyHandlers.ofByteArray()).body());
                System.out.println();
            }
        }
    }
}
