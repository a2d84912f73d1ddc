package chain

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"time"
)

// handshakeTime limits one call of [Served].
const handshakeTime = 5 * time.Second

// Served returns the chain that a server shows in a handshake, unverified, so that a bad one can be described.
// It has at least the leaf.
func Served(ctx context.Context, address string) (served []*x509.Certificate, err error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTime)
	defer cancel()
	var provedKey bool
	dialer := tls.Dialer{Config: &tls.Config{
		InsecureSkipVerify: true,
		VerifyConnection:   func(state tls.ConnectionState) error { served = state.PeerCertificates; return nil },
		// A server that wants a client certificate has signed with its own key by then.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			provedKey = true
			return new(tls.Certificate), nil
		},
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	} else if !provedKey {
		return nil, err
	}
	return served, nil
}
