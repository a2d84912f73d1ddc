package reload

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"slices"

	"github.com/certrotor/certrotor/internal/chain"
)

// A ServerSource has a serving certificate, as a [KeyPair] and a manager do.
type ServerSource interface {
	GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error)
}

// A ClientSource has a client certificate, as a [KeyPair] and a manager do.
type ClientSource interface {
	GetClientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error)
}

// ServerConfig serves source's current certificate. Unless clientCAs is nil, it
// requires a client certificate from one of the pool's current CAs, also in a
// resumed session. Connections that are already open are not checked again.
//
// Set further fields on the result itself, not on a clone. HTTP/2 needs none,
// for net/http or gRPC. Leave Certificates empty: it would be served to clients
// that send no name.
func ServerConfig(source ServerSource, clientCAs *Pool) *tls.Config {
	config := &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: source.GetCertificate}
	if clientCAs == nil {
		return config
	}
	// The empty pool admits nobody if a caller replaces GetConfigForClient.
	config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		pool, err := clientCAs.file.current()
		if err != nil {
			return nil, err
		}
		// crypto/tls resumes a session only if its chain ends in these ClientCAs.
		current := config.Clone()
		current.ClientCAs = pool
		if len(current.NextProtos) == 0 {
			current.NextProtos = protocolsFor(hello)
		}
		return current, nil
	}
	return config
}

// protocolsFor stands in for the NextProtos that net/http and gRPC set on a
// clone of their own, which GetConfigForClient cannot see.
func protocolsFor(hello *tls.ClientHelloInfo) []string {
	server, isHTTP := hello.Context().Value(http.ServerContextKey).(*http.Server)
	switch {
	case isHTTP && server.TLSNextProto["h2"] != nil:
		return []string{"h2", "http/1.1"}
	case isHTTP:
		return []string{"http/1.1"}
	case slices.Equal(hello.SupportedProtos, []string{"h2"}):
		return []string{"h2"}
	}
	return nil
}

// ClientConfig presents source's current certificate, or none if source is nil.
// It verifies servers against the current CAs of roots, also in a resumed
// session, or against the system's if roots is nil.
//
// serverName is the DNS name or IP address that the server's certificate must
// have. If it is empty, the name that is dialed counts. To dial an IP address
// with roots, pass it here: crypto/tls does not tell a verifier which one it dialed.
func ClientConfig(source ClientSource, roots *Pool, serverName string) *tls.Config {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: serverName}
	if source != nil {
		config.GetClientCertificate = source.GetClientCertificate
	}
	if roots != nil {
		// RootCAs cannot change, so VerifyConnection takes over the whole check.
		config.InsecureSkipVerify = true
		config.VerifyConnection = func(state tls.ConnectionState) error {
			return roots.verifyServer(state.PeerCertificates, cmp.Or(state.ServerName, serverName))
		}
	}
	return config
}

func (p *Pool) verifyServer(served []*x509.Certificate, name string) error {
	roots, err := p.file.current()
	switch {
	case err != nil:
		return err
	case name == "":
		return errors.New("reload: no server name to verify; to dial an IP address, pass it to ClientConfig")
	case len(served) == 0:
		return errors.New("reload: the server sent no certificate")
	}
	if _, err := served[0].Verify(x509.VerifyOptions{DNSName: name, Roots: roots, Intermediates: chain.Pool(served[1:])}); err != nil {
		return &tls.CertificateVerificationError{UnverifiedCertificates: served, Err: err}
	}
	return nil
}
