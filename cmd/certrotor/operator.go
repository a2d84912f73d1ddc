package main

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/kube"
)

// operatorFlags find credentials as kubectl does, or in the pod.
type operatorFlags struct {
	kubeconfig, context string
}

func (f *operatorFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: $KUBECONFIG, ~/.kube/config, or the pod's service account)")
	flags.StringVar(&f.context, "context", "", "`name` of the kubeconfig context to use")
}

var errNoCredentials = errors.New("no cluster credentials: pass --kubeconfig, set KUBECONFIG, or run in a pod with a service account")

func (f *operatorFlags) restConfig() (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = f.kubeconfig, nil
	for _, path := range rules.GetLoadingPrecedence() {
		if _, err := clientcmd.LoadFromFile(path); err != nil && !errors.As(err, new(*fs.PathError)) {
			return nil, fmt.Errorf("%s: %w; mend it, or pass another --kubeconfig", path, kube.BadKubeconfig(err))
		}
	}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: f.context}).ClientConfig()
	switch {
	case clientcmd.IsEmptyConfig(err) && f.kubeconfig != "":
		return nil, fmt.Errorf("--kubeconfig %s names no cluster; set its current-context, or pass --context", f.kubeconfig)
	case clientcmd.IsEmptyConfig(err):
		return nil, errNoCredentials
	case err != nil:
		return nil, fmt.Errorf("%w; check --kubeconfig and --context", err)
	}
	return config, nil
}
