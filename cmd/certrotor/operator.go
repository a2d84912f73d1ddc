package main

import (
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
)

// operatorFlags find credentials as kubectl does, or in the pod.
type operatorFlags struct {
	kubeconfig, context string
}

func (f *operatorFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: $KUBECONFIG, ~/.kube/config, or the pod's service account)")
	flags.StringVar(&f.context, "context", "", "`name` of the kubeconfig context to use")
}

// restConfig reads the files afresh, so that a replaced token works.
func (f *operatorFlags) restConfig() (*rest.Config, error) {
	return kubeconfig.Find(f.kubeconfig, f.context)
}

// dial returns a Conn that follows the files.
func (f *operatorFlags) dial() (*kube.Conn, error) {
	if _, err := f.restConfig(); err != nil {
		return nil, err
	}
	conn, err := kube.Open(f.restConfig)
	if err != nil {
		return nil, fmt.Errorf("%w; check --kubeconfig and --context", err)
	}
	return conn, nil
}

// dialPatiently is for a command that ends. It waits for a busy server, and says so once.
func (f *operatorFlags) dialPatiently(cmd *cobra.Command) (*kube.Conn, error) {
	conn, err := f.dial()
	if err != nil {
		return nil, err
	}
	return conn.Patient(func(err error) { cmd.PrintErrf("warning: %v; waiting\n", err) }), nil
}

// credentials are operatorFlags for package agent.
type credentials struct{ operatorFlags }

func (c credentials) RESTConfig() (*rest.Config, error) { return c.restConfig() }

// ifGiven returns nil if the flags name no credentials.
func (f operatorFlags) ifGiven() agent.Credentials {
	if f == (operatorFlags{}) {
		return nil
	}
	return credentials{f}
}
