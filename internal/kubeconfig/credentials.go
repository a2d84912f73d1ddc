package kubeconfig

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net/http"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"

	"github.com/certrotor/certrotor/internal/connpool"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// Pair reads the user's certificate and key. It returns nil if the user names none.
func (f *File) Pair() (*tls.Certificate, error) {
	if len(f.User.ClientCertificateData) == 0 && f.User.ClientCertificate == "" {
		return nil, nil
	}
	certData, certErr := inlineOrFile(f.User.ClientCertificateData, f.User.ClientCertificate)
	keyData, keyErr := inlineOrFile(f.User.ClientKeyData, f.User.ClientKey)
	pair, pairErr := pemfile.ParsePair(nil, certData, keyData)
	if err := cmp.Or(certErr, keyErr, pairErr); err != nil {
		return nil, fmt.Errorf("%s: its certificate: %w", f.Path, err)
	}
	return pair, nil
}

// HasToken reports whether the user has a credential other than a certificate.
func (f *File) HasToken() bool {
	return f.User.Token != "" || f.User.TokenFile != "" || f.User.Exec != nil || f.User.AuthProvider != nil
}

// Token reads the user's bearer token. It is empty if there is none.
func (f *File) Token() (token string, err error) {
	token = f.User.Token
	if f.User.TokenFile != "" {
		token, err = pemfile.ReadText(f.User.TokenFile)
	}
	return strings.TrimSpace(token), err
}

// Anonymous returns a config for the server, with no credentials.
func (f *File) Anonymous() (*rest.Config, error) { return f.configFor(clientcmdapi.NewAuthInfo()) }

// WithToken returns a config with all of the user's credentials but [File.Pair].
func (f *File) WithToken() (*rest.Config, error) {
	if provider := f.User.AuthProvider; provider != nil {
		return nil, fmt.Errorf("%s: the auth-provider %q is not supported; give its user an exec plugin (kubelogin, for oidc), a token or a certificate",
			f.Path, provider.Name)
	}
	token, err := f.Token()
	if err != nil {
		return nil, fmt.Errorf("%s: its token: %w", f.Path, err)
	}
	user := f.User.DeepCopy()
	user.ClientCertificate, user.ClientCertificateData, user.ClientKey, user.ClientKeyData = "", nil, "", nil
	user.Token, user.TokenFile = token, ""
	config, err := f.configFor(user)
	// Like client-go, it sends no token without TLS.
	if err == nil && f.User.TokenFile != "" && config.BearerToken != "" {
		config.BearerToken = ""
		config.Wrap(f.sendToken)
	}
	return config, err
}

func (f *File) configFor(user *clientcmdapi.AuthInfo) (*rest.Config, error) {
	cluster := f.Cluster.DeepCopy()
	cluster.CertificateAuthority, cluster.CertificateAuthorityData = "", f.CA
	config, err := clientcmd.NewDefaultClientConfig(oneContext(cluster, user), nil).ClientConfig()
	if err == nil {
		_, _, err = rest.DefaultServerUrlFor(config)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Path, err)
	}
	return config, nil
}

// sendToken reads the token file for each request. client-go would send its byte-order mark along.
func (f *File) sendToken(next http.RoundTripper) http.RoundTripper {
	return connpool.RoundTripFunc(func(request *http.Request) (*http.Response, error) {
		token, err := f.Token()
		if err != nil {
			return connpool.Fail(request, err)
		}
		return transport.NewBearerAuthRoundTripper(token, next).RoundTrip(request)
	})
}
