// Package kubeconfig reads kubeconfigs, and the files that they name, as people
// save them. Its errors never quote a file, which may hold a token or a key.
package kubeconfig

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"

	"github.com/certrotor/certrotor/internal/connpool"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// A File is one reading of a kubeconfig's current context, with absolute paths.
// Unlike client-go's, it does not fail for a missing client certificate.
type File struct {
	// Path is empty for a pod's service account.
	Path    string
	Cluster *clientcmdapi.Cluster
	User    *clientcmdapi.AuthInfo
	// CA is the cluster's CAs as clean PEM, and LeftOut names those that Go cannot parse.
	CA      []byte
	LeftOut error
}

// Read reads the kubeconfig at path, and its CA file.
func Read(path string) (*File, error) {
	config, err := load(path)
	if err != nil {
		return nil, err
	}
	return fromContext(path, config, config.CurrentContext)
}

func load(path string) (*clientcmdapi.Config, error) {
	text, err := pemfile.ReadText(path)
	if err != nil {
		return nil, err
	}
	config, err := clientcmd.Load([]byte(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, explain(text, err))
	}
	dir, err := filepath.Abs(filepath.Dir(path))
	return config, cmp.Or(err, clientcmd.ResolvePaths(clientcmd.GetConfigFileReferences(config), dir))
}

// A Part is a cluster's CAs, or a user's certificate. It is in Data, or else in File.
type Part struct {
	Name, File string
	Data       []byte
}

// Certificates returns the parts of all contexts, if the file is meant as a kubeconfig.
func Certificates(path string) (parts []Part, isKubeconfig bool, err error) {
	text, _ := pemfile.ReadText(path)
	if !regexp.MustCompile(`(?m)^(clusters|users):|"(clusters|users)"\s*:`).MatchString(text) {
		return nil, false, nil
	}
	config, err := load(path)
	if err != nil {
		return nil, true, err
	}
	add := func(name, file string, data []byte) {
		if len(data) > 0 {
			parts = append(parts, Part{Name: name, Data: data})
		} else if file != "" {
			parts = append(parts, Part{Name: name, File: file})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(config.AuthInfos)) {
		add("user "+name, config.AuthInfos[name].ClientCertificate, config.AuthInfos[name].ClientCertificateData)
	}
	for _, name := range slices.Sorted(maps.Keys(config.Clusters)) {
		add(strings.TrimSpace("cluster "+name), config.Clusters[name].CertificateAuthority, config.Clusters[name].CertificateAuthorityData)
	}
	return parts, true, nil
}

// explain stands in for an error of client-go's parser, which can quote the file.
func explain(text string, parserErr error) error {
	if field := regexp.MustCompile(`([a-z-]+)-data"?:[\s|>"'+-]*BEGIN `).FindStringSubmatch(text); field != nil {
		return fmt.Errorf("%[1]s-data holds raw PEM; put in the output of base64 -w0 FILE, or name the file in %[1]s", field[1])
	}
	if line := regexp.MustCompile(`yaml: line (\d+):`).FindStringSubmatch(parserErr.Error()); line != nil {
		return fmt.Errorf("it is not a kubeconfig: the YAML breaks near line %s", line[1])
	}
	if strings.Contains(parserErr.Error(), "illegal base64") {
		return errors.New("certificate-authority-data, client-certificate-data or client-key-data is not base64; put in the output of base64 -w0 FILE")
	}
	return errors.New("it is not a kubeconfig, or has a wrong field or the same name twice")
}

var errNoServer = errors.New("its current-context leads to no server")

func fromContext(path string, config *clientcmdapi.Config, name string) (*File, error) {
	context := config.Contexts[name]
	if context == nil || config.Clusters[context.Cluster] == nil || config.Clusters[context.Cluster].Server == "" {
		return nil, fmt.Errorf("%s: %w", path, errNoServer)
	}
	f := &File{Path: path, Cluster: config.Clusters[context.Cluster], User: cmp.Or(config.AuthInfos[context.AuthInfo], clientcmdapi.NewAuthInfo())}
	if err := f.readCA(); err != nil {
		return nil, fmt.Errorf("%s: its certificate authority: %w", path, err)
	}
	if _, err := f.Anonymous(); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *File) readCA() error {
	data, err := inlineOrFile(f.Cluster.CertificateAuthorityData, f.Cluster.CertificateAuthority)
	if err != nil || len(data) == 0 && f.Cluster.CertificateAuthority == "" {
		return err
	}
	contents, err := pemfile.ParseBundle(data)
	f.CA, f.LeftOut = pemfile.EncodeBundle(contents.Certificates), contents.LeftOut
	return err
}

func inlineOrFile(data []byte, path string) ([]byte, error) {
	if len(data) > 0 || path == "" {
		return data, nil
	}
	return pemfile.ReadFile(path)
}

// Paths returns the kubeconfig's path and those of the files that it names. Some may be empty.
func (f *File) Paths() []string {
	return []string{f.Path, f.Cluster.CertificateAuthority, f.User.ClientCertificate, f.User.ClientKey, f.User.TokenFile}
}

// SameAddress reports whether both lead to one server, whichever CAs they trust.
func (f *File) SameAddress(other *File) bool {
	a, b := f.Cluster, other.Cluster
	return a.Server == b.Server && a.TLSServerName == b.TLSServerName && a.ProxyURL == b.ProxyURL && a.InsecureSkipTLSVerify == b.InsecureSkipTLSVerify
}

// SameServer is like SameAddress, and also compares the CAs.
func (f *File) SameServer(other *File) bool {
	return f.SameAddress(other) && bytes.Equal(f.CA, other.CA)
}

// SameUser compares the users' entries, but not the files that they name.
func (f *File) SameUser(other *File) bool { return reflect.DeepEqual(f.User, other.User) }

// Encode returns a kubeconfig with one context.
func Encode(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) ([]byte, error) {
	return clientcmd.Write(oneContext(cluster, user))
}

func oneContext(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) clientcmdapi.Config {
	return clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"default-cluster": cluster},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default-auth": user},
		Contexts:       map[string]*clientcmdapi.Context{"default-context": {Cluster: "default-cluster", AuthInfo: "default-auth", Namespace: "default"}},
		CurrentContext: "default-context",
	}
}

// WithCA returns f if it has this bundle, or else a copy with the bundle embedded.
func (f *File) WithCA(bundle []byte) *File {
	if bytes.Equal(bundle, f.CA) {
		return f
	}
	changed := *f
	changed.CA, changed.Cluster = bundle, f.Cluster.DeepCopy()
	changed.Cluster.CertificateAuthority, changed.Cluster.CertificateAuthorityData = "", bundle
	return &changed
}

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

// ErrNoCredentials says that [Find] found no kubeconfig, and is not in a pod.
var ErrNoCredentials = errors.New("no cluster credentials: pass --kubeconfig, set KUBECONFIG, or run in a pod with a service account")

// Find looks for credentials as kubectl does: at path, or else in $KUBECONFIG,
// ~/.kube/config or the pod's service account. The context is optional.
func Find(path, context string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = path
	merged, source := clientcmdapi.NewConfig(), ""
	// The first file with a name wins.
	for _, each := range slices.Backward(rules.GetLoadingPrecedence()) {
		config, err := load(each)
		if path == "" && errors.Is(err, fs.ErrNotExist) || each == "" || each == os.DevNull {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("%w; correct it, or pass another --kubeconfig", err)
		}
		maps.Copy(merged.Clusters, config.Clusters)
		maps.Copy(merged.AuthInfos, config.AuthInfos)
		maps.Copy(merged.Contexts, config.Contexts)
		merged.CurrentContext, source = cmp.Or(config.CurrentContext, merged.CurrentContext), each
	}
	f, err := fromContext(source, merged, cmp.Or(context, merged.CurrentContext))
	switch {
	case err == nil:
		return f.restConfig()
	case !errors.Is(err, errNoServer):
		return nil, err
	case context != "":
		return nil, fmt.Errorf("the context %q does not exist or names no cluster; check --kubeconfig and --context", context)
	case path != "" || merged.CurrentContext != "":
		return nil, fmt.Errorf("--kubeconfig %s names no cluster; set its current-context, or pass --context", cmp.Or(path, source))
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, ErrNoCredentials
	}
	return config, nil
}

func (f *File) restConfig() (*rest.Config, error) {
	config, configErr := f.WithToken()
	pair, err := f.Pair()
	if err := cmp.Or(configErr, err); err != nil {
		return nil, err
	}
	if pair != nil {
		config.CertData = pemfile.EncodeCertificates(pair.Certificate...)
		config.KeyData, err = pemfile.EncodeKey(pair.PrivateKey)
	}
	return config, err
}

// InCluster returns a pod's service account as a File.
func InCluster() (*File, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, err
	}
	pod := oneContext(&clientcmdapi.Cluster{Server: config.Host, CertificateAuthority: config.CAFile}, &clientcmdapi.AuthInfo{TokenFile: config.BearerTokenFile})
	return fromContext("", &pod, pod.CurrentContext)
}
