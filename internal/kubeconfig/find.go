package kubeconfig

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/internal/pemfile"
)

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
