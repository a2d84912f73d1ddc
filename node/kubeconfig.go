package node

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"reflect"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// A kubeconfig is one reading of a file's current context, and of the files that it names.
// client-go would refuse the whole file for a missing client certificate, and cache the rest.
type kubeconfig struct {
	path    string
	cluster *clientcmdapi.Cluster
	user    *clientcmdapi.AuthInfo
	server  *url.URL
	ca      []byte
	// pair is the user's certificate, and pairErr is why it cannot be read.
	pair    *tls.Certificate
	pairErr error
}

func readKubeconfig(path string) (*kubeconfig, error) {
	data, err := pemfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	k, err := parseKubeconfig(path, data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return k, nil
}

func parseKubeconfig(path string, data []byte) (*kubeconfig, error) {
	file, err := clientcmd.Load(data)
	if err != nil {
		return nil, kube.BadKubeconfig(err)
	}
	context := file.Contexts[file.CurrentContext]
	if context == nil || file.Clusters[context.Cluster] == nil || file.Clusters[context.Cluster].Server == "" {
		return nil, errors.New("its current-context leads to no server")
	}
	k := &kubeconfig{path: path, cluster: file.Clusters[context.Cluster], user: cmp.Or(file.AuthInfos[context.AuthInfo], clientcmdapi.NewAuthInfo())}
	if err := clientcmd.ResolvePaths(clientcmd.GetConfigFileReferences(file), filepath.Dir(path)); err != nil {
		return nil, err
	}
	if k.ca, err = readCA(k.cluster); err != nil {
		return nil, fmt.Errorf("its certificate authority: %w", err)
	}
	k.pair, k.pairErr = readPair(k.user)
	config, err := k.restConfig(false)
	if err == nil {
		k.server, _, err = rest.DefaultServerUrlFor(config)
	}
	return k, err
}

func inlineOrFile(data []byte, path string) ([]byte, error) {
	if len(data) > 0 || path == "" {
		return data, nil
	}
	return pemfile.ReadFile(path)
}

func readCA(cluster *clientcmdapi.Cluster) (bundle []byte, err error) {
	data, err := inlineOrFile(cluster.CertificateAuthorityData, cluster.CertificateAuthority)
	if err != nil || len(data) == 0 && cluster.CertificateAuthority == "" {
		return nil, err
	}
	contents, err := pemfile.ParseBundle(data)
	for _, cert := range contents.Certificates {
		bundle = append(bundle, pemfile.EncodeCertificates(cert.Raw)...)
	}
	return bundle, err
}

func readPair(user *clientcmdapi.AuthInfo) (*tls.Certificate, error) {
	if len(user.ClientCertificateData) == 0 && user.ClientCertificate == "" {
		return nil, nil
	}
	certData, certErr := inlineOrFile(user.ClientCertificateData, user.ClientCertificate)
	keyData, keyErr := inlineOrFile(user.ClientKeyData, user.ClientKey)
	certs, certFormatErr := pemfile.Parse(certData)
	keys, keyFormatErr := pemfile.Parse(keyData)
	if err := cmp.Or(certErr, keyErr, certFormatErr, keyFormatErr); err != nil {
		return nil, err
	}
	return pemfile.Contents{Certificates: certs.Certificates, Keys: keys.Keys}.Pair()
}

// restConfig has no client certificate. With withUser it has the user's other credentials.
func (k *kubeconfig) restConfig(withUser bool) (*rest.Config, error) {
	cluster, user := k.cluster.DeepCopy(), clientcmdapi.NewAuthInfo()
	cluster.CertificateAuthority, cluster.CertificateAuthorityData = "", k.ca
	if withUser {
		user = k.user.DeepCopy()
		user.ClientCertificate, user.ClientCertificateData, user.ClientKey, user.ClientKeyData = "", nil, "", nil
	}
	return clientcmd.NewDefaultClientConfig(oneContext(cluster, user), nil).ClientConfig()
}

func oneContext(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) clientcmdapi.Config {
	return clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"default-cluster": cluster},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default-auth": user},
		Contexts:       map[string]*clientcmdapi.Context{"default-context": {Cluster: "default-cluster", AuthInfo: "default-auth", Namespace: "default"}},
		CurrentContext: "default-context",
	}
}

func (k *kubeconfig) sameServer(other *kubeconfig) bool {
	a, b := k.cluster, other.cluster
	return a.Server == b.Server && a.TLSServerName == b.TLSServerName && a.ProxyURL == b.ProxyURL &&
		a.InsecureSkipTLSVerify == b.InsecureSkipTLSVerify && bytes.Equal(k.ca, other.ca)
}

func (k *kubeconfig) sameUser(other *kubeconfig) bool {
	return reflect.DeepEqual(k.user, other.user) && samePair(k.pair, other.pair)
}

func samePair(a, b *tls.Certificate) bool {
	return a == b || a != nil && b != nil && a.Leaf.Equal(b.Leaf)
}

// hasToken reports whether the user has a credential other than a certificate.
func (k *kubeconfig) hasToken() bool {
	return k.user.Token != "" || k.user.TokenFile != "" || k.user.Exec != nil || k.user.AuthProvider != nil
}

// modified returns zero for a file that is missing.
func modified(path string) (unixNano int64) {
	if info, err := os.Stat(path); err == nil {
		return info.ModTime().UnixNano()
	}
	return 0
}
