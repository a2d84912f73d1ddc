package reload_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/reload"
)

func keyPairOf(t *testing.T, pair testpki.Pair, intermediates ...[]byte) *reload.KeyPair {
	files := newPairFiles(t)
	files.write(pair)
	testfiles.Write(files.cert, append([][]byte{pair.Cert}, intermediates...)...)
	return files.follow(t, eventsOnly)
}

// newPool returns an empty pool, and a function that changes its CAs.
func newPool(t *testing.T) (*reload.Pool, func(cas ...[]byte)) {
	file := filepath.Join(t.TempDir(), "ca.crt")
	pool := testpki.Must(reload.NewPool(reload.PoolConfig{File: file, Logger: slog.New(slog.DiscardHandler)}))
	testrun.Start(t, pool.Run)
	return pool, func(cas ...[]byte) {
		changed := pool.Changed()
		testfiles.Replace(file, cas...)
		<-changed
	}
}

// serve answers with the name of the CA that vouches for the client, if any.
func serve(t *testing.T, config *tls.Config) (port string) {
	listener := testpki.Must(net.Listen("tcp", "127.0.0.1:0"))
	server := &http.Server{TLSConfig: config, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0)}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for _, chain := range r.TLS.VerifiedChains {
			_, _ = io.WriteString(w, chain[len(chain)-1].Subject.CommonName)
		}
	})
	go func() { _ = server.ServeTLS(listener, "", "") }()
	t.Cleanup(func() { _ = server.Close() })
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	return port
}

type answer struct {
	*http.Response
	body string
}

func get(config *tls.Config, host, port string) (answer, error) {
	client := http.Client{Transport: &http.Transport{TLSClientConfig: config.Clone(), DisableKeepAlives: true, ForceAttemptHTTP2: true}}
	response, err := client.Get("https://" + net.JoinHostPort(host, port))
	if err != nil {
		return answer{}, err
	}
	body, err := io.ReadAll(response.Body)
	return answer{response, string(body)}, errors.Join(err, response.Body.Close())
}

func TestServerConfigServesTheNewPairWithoutSNI(t *testing.T) {
	ca, files := testpki.NewCA("ca"), newPairFiles(t)
	keys := files.follow(t, eventsOnly)
	port := serve(t, reload.ServerConfig(keys, nil))
	for range 2 {
		pair := ca.Leaf()
		files.write(pair)
		testrun.Await(t, "the pair", holds(keys, pair))
		if got := testpki.Must(get(&tls.Config{RootCAs: ca.Pool()}, "127.0.0.1", port)); !got.TLS.PeerCertificates[0].Equal(pair.TLS.Leaf) {
			t.Fatal("another certificate was served")
		}
	}
}

func TestServerConfigAdmitsClientsOfTheCurrentCAsOnly(t *testing.T) {
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		t.Run(tls.VersionName(version), func(t *testing.T) {
			a, b := testpki.NewCA("a"), testpki.NewCA("b")
			pool, trust := newPool(t)
			port := serve(t, reload.ServerConfig(keyPairOf(t, a.Leaf()), pool))
			client := func(source reload.ClientSource) *tls.Config {
				config := reload.ClientConfig(source, nil, "")
				config.RootCAs, config.MaxVersion, config.ClientSessionCache = a.Pool(), version, tls.NewLRUClientSessionCache(1)
				return config
			}
			clients := []*tls.Config{client(nil), client(keyPairOf(t, a.Leaf())), client(keyPairOf(t, b.Leaf()))}
			expect := func(want string) {
				t.Helper()
				admitted := ""
				for _, config := range clients {
					if got, err := get(config, "127.0.0.1", port); err == nil {
						admitted += "[" + got.body + "]"
					}
				}
				if admitted != want {
					t.Fatalf("admitted %q, want %q", admitted, want)
				}
			}
			expect("")
			trust(a.Cert)
			expect("[a]")
			trust(a.Cert, b.Cert)
			expect("[a][b]")
			if got := testpki.Must(get(clients[1], "127.0.0.1", port)); !got.TLS.DidResume || got.ProtoMajor != 2 {
				t.Fatalf("resumed: %v, over %s", got.TLS.DidResume, got.Proto)
			}
			trust(b.Cert)
			expect("[b]")
		})
	}
}

func TestClientConfigTrustsServersOfTheCurrentCAsOnly(t *testing.T) {
	a, b := testpki.NewCA("a"), testpki.NewCA("b")
	intermediate := a.Intermediate("intermediate")
	port := serve(t, reload.ServerConfig(keyPairOf(t, intermediate.Leaf(), intermediate.Cert), nil))
	pool, trust := newPool(t)
	config := reload.ClientConfig(nil, pool, "127.0.0.1")
	config.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	if _, err := get(config, "127.0.0.1", port); err == nil || !strings.Contains(err.Error(), "no CA pool yet") {
		t.Fatalf("without CAs: %v", err)
	}
	trust(a.Cert)
	testpki.Must(get(config, "127.0.0.1", port))
	if !testpki.Must(get(config, "127.0.0.1", port)).TLS.DidResume {
		t.Fatal("the session was not resumed")
	}
	trust(b.Cert)
	if _, err := get(config, "127.0.0.1", port); !errors.As(err, new(x509.UnknownAuthorityError)) {
		t.Fatalf("after the CA left: %v", err)
	}
}

func TestClientConfigChecksTheHostName(t *testing.T) {
	ca := testpki.NewCA("ca")
	pool, trust := newPool(t)
	trust(ca.Cert)
	right := serve(t, reload.ServerConfig(keyPairOf(t, ca.Leaf()), nil))
	wrong := serve(t, reload.ServerConfig(keyPairOf(t, ca.Leaf(func(c *x509.Certificate) {
		c.DNSNames, c.IPAddresses = []string{"other.test"}, []net.IP{net.IPv4(127, 0, 0, 2)}
	})), nil))
	for _, c := range []struct{ serverName, dial, port, want string }{
		{"", "localhost", right, ""},
		{"127.0.0.1", "127.0.0.1", right, ""},
		{"other.test", "127.0.0.1", wrong, ""},
		{"", "localhost", wrong, "not localhost"},
		{"127.0.0.1", "127.0.0.1", wrong, "not 127.0.0.1"},
		{"", "127.0.0.1", wrong, "pass it to ClientConfig"},
	} {
		_, err := get(reload.ClientConfig(nil, pool, c.serverName), c.dial, c.port)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestServerConfigKeepsALPNForServersThatCloneIt(t *testing.T) {
	ca := testpki.NewCA("ca")
	keys := keyPairOf(t, ca.Leaf())
	pool, trust := newPool(t)
	trust(ca.Cert)
	negotiate := func(serve func(net.Listener, *tls.Config), offer ...string) string {
		listener := testpki.Must(net.Listen("tcp", "127.0.0.1:0"))
		defer func() { _ = listener.Close() }()
		go serve(listener, reload.ServerConfig(keys, pool).Clone())
		client := reload.ClientConfig(keys, pool, "127.0.0.1")
		client.NextProtos = offer
		conn := testpki.Must(tls.Dial("tcp", listener.Addr().String(), client))
		defer func() { _ = conn.Close() }()
		return conn.ConnectionState().NegotiatedProtocol
	}
	withHTTP2 := func(l net.Listener, c *tls.Config) { _ = (&http.Server{TLSConfig: c}).ServeTLS(l, "", "") }
	withoutHTTP2 := func(l net.Listener, c *tls.Config) {
		server := &http.Server{TLSConfig: c, Protocols: new(http.Protocols)}
		server.Protocols.SetHTTP1(true)
		_ = server.ServeTLS(l, "", "")
	}
	plain := func(l net.Listener, c *tls.Config) {
		_, _ = io.Copy(io.Discard, tls.Server(testpki.Must(l.Accept()), c))
	}
	got := []string{negotiate(withHTTP2, "h2", "http/1.1"), negotiate(withoutHTTP2, "h2", "http/1.1"), negotiate(plain, "h2"), negotiate(plain, "h2", "http/1.1")}
	if strings.Join(got, ",") != "h2,http/1.1,h2," {
		t.Errorf("negotiated %q", got)
	}
}
