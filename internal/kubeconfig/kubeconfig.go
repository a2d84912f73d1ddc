// Package kubeconfig reads kubeconfigs, and the files that they name, as people
// save them. Its errors never quote a file, which may hold a token or a key.
package kubeconfig

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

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
