import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.Socket;
import java.nio.file.Path;
import java.security.KeyStore;
import javax.net.ssl.*;

/** Calls a port on loopback over mutual TLS again and again: Client FOLDER PASSWORD HOST PORT. It prints a line for each call. */
public class Client {
  public static void main(String[] args) throws Exception {
    for (; ; Thread.sleep(200)) {
      try {
        System.out.println(call(Path.of(args[0]), args[1].toCharArray(), args[2], Integer.parseInt(args[3])));
      } catch (Exception e) {
        System.out.println(e);
      }
    }
  }

  static String call(Path folder, char[] password, String host, int port) throws Exception {
    var keys = KeyManagerFactory.getInstance("PKIX");
    keys.init(KeyStore.getInstance(folder.resolve("keystore.p12").toFile(), password), password);
    var trust = TrustManagerFactory.getInstance("PKIX");
    trust.init(KeyStore.getInstance(folder.resolve("truststore.p12").toFile(), password));
    var context = SSLContext.getInstance("TLS");
    context.init(keys.getKeyManagers(), trust.getTrustManagers(), null);
    try (var socket = (SSLSocket) context.getSocketFactory().createSocket(new Socket("127.0.0.1", port), host, port, true)) {
      var parameters = socket.getSSLParameters();
      parameters.setEndpointIdentificationAlgorithm("HTTPS");
      socket.setSSLParameters(parameters);
      socket.getOutputStream().write("GET / HTTP/1.0\r\n\r\n".getBytes());
      return new BufferedReader(new InputStreamReader(socket.getInputStream())).readLine();
    }
  }
}
