package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/trust"
)

const rotateServingFlag = "rotate-server-certificates"

// agentFlags are also the top level of the configuration file.
type agentFlags struct {
	certificateFlags
	outputFlags
	daemonFlags
	name, kubeconfig, bootstrap string
	hostKey                     string
	rotateClient, rotateServing bool
	types, cidrs, extra         []string
	caFrom                      []string
	report                      bool
	certFile, keyFile           string
	// askedToRotateServing tells the user's choice from the default.
	askedToRotateServing bool
}

func (f *agentFlags) register(flags *pflag.FlagSet) {
	flags.SortFlags = false
	flags.StringVar(&f.name, "node-name", "", "`name` of this host's Node; also spelt --hostname-override (default: the host name)")
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if name == "hostname-override" {
			return "node-name"
		}
		return pflag.NormalizedName(name)
	})
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file`, written after a bootstrap (default: kubeconfig in --cert-dir)")
	flags.StringVar(&f.bootstrap, "bootstrap-kubeconfig", "", "kubeconfig `file` to use whenever there is no working client certificate")
	flags.StringVar(&f.hostKey, "host-key", "", hostKeyUsage)
	flags.BoolVar(&f.rotateClient, "rotate-certificates", true, "keep a client certificate; if false, use --kubeconfig as it is, or the pod's service account")
	flags.BoolVar(&f.rotateServing, rotateServingFlag, true, "keep a serving certificate")
	flags.StringSliceVar(&f.types, "address-type", nil, "take only addresses of this `type`, such as InternalIP; repeatable")
	flags.StringSliceVar(&f.cidrs, "address-cidr", nil, "take only IPs in this `CIDR`; repeatable")
	flags.StringSliceVar(&f.extra, "extra-name", nil, "also ask for this DNS `name` or IP; repeatable")
	flags.StringArrayVar(&f.caFrom, "ca-from", nil, "follow the cluster's CAs from this `source` of certrotor trust; repeatable")
	flags.BoolVar(&f.report, "report", false, "keep a summary of the certificates on this host's Node, for certrotor fleet")
	f.certificateFlags.register(flags)
	flags.StringVar(&f.certFile, "tls-cert-file", "", "follow the serving certificate in this `file`, and ask for none")
	flags.StringVar(&f.keyFile, "tls-private-key-file", "", "`file` with the key of --tls-cert-file (default: the same file)")
	f.outputFlags.register(flags)
	f.daemonFlags.register(flags)
}

func (f *agentFlags) agentConfig(file *configFile) (agent.Config, error) {
	config := agent.Config{Dir: f.dir, Certificates: file.certificates, Trust: file.trust}
	hasEntries := len(file.places) > 0
	output, err := f.output()
	if err := cmp.Or(err, f.certificateFlags.validate(f.outDir), f.daemonFlags.validate(), f.validate(hasEntries)); err != nil {
		return config, err
	}
	for i := range config.Certificates {
		config.Certificates[i].Keys = f.withHostTPM(config.Certificates[i].Keys)
	}
	if f.certFile != "" {
		config.KeyPair, output = &agent.KeyPair{CertFile: f.certFile, KeyFile: f.keyFile, Output: output}, agent.Output{}
	}
	if f.hasNode(hasEntries) {
		config.Node, err = f.node(output)
		return config, err
	}
	fallback := agent.Credentials(credentials{operatorFlags{kubeconfig: f.kubeconfig}})
	for i := range config.Certificates {
		config.Certificates[i].Credentials = cmp.Or(config.Certificates[i].Credentials, fallback)
	}
	for i := range config.Trust {
		config.Trust[i].Credentials = cmp.Or(config.Trust[i].Credentials, fallback)
	}
	return config, nil
}

// withHostTPM makes a plain --key-type tpm mean the TPM that holds the host key.
func (f *agentFlags) withHostTPM(provider keys.Provider) keys.Provider {
	if device, named := parseTPM(f.hostKey); named && provider == (tpm.Device{}) {
		return device
	}
	return provider
}

func (f *agentFlags) validate(hasEntries bool) error {
	switch {
	case f.hostKey != "" && !f.rotateClient:
		return errors.New("--host-key is for the client certificate; drop it, or --rotate-certificates=false")
	case f.keyFile != "" && f.certFile == "":
		return errors.New("--tls-private-key-file needs --tls-cert-file")
	case f.certFile != "" && f.askedToRotateServing:
		return errors.New("--tls-cert-file and --rotate-server-certificates both give a serving certificate; drop one")
	case f.certFile != "" && !f.hasNode(hasEntries) && !f.hasOutput() && f.metrics.addr == "" && !f.once:
		return errors.New("nothing would use --tls-cert-file; add --serve, --out-dir, --exec or --pid-file")
	case f.certFile == "" && !f.rotateServing && f.serve != "":
		return errors.New("--serve needs a serving certificate; drop --rotate-server-certificates=false, or pass --tls-cert-file")
	}
	return nil
}

// hasNode is false for a followed pair or a file's entries alone, unless some flag makes sense only for a node.
func (f *agentFlags) hasNode(hasEntries bool) bool {
	inCluster := f.kubeconfig != "" || f.bootstrap != "" || f.hostKey != "" || f.report || len(f.caFrom) > 0
	switch {
	case f.certFile != "":
		return inCluster
	case !hasEntries || f.hasOutput():
		return true
	case !f.rotateClient && !f.rotateServing:
		return false
	}
	return inCluster || f.name != "" || len(f.types)+len(f.cidrs)+len(f.extra) > 0 || !isMissing(f.kubeconfigPath())
}

func (f *agentFlags) kubeconfigPath() string {
	return cmp.Or(f.kubeconfig, filepath.Join(f.dir, "kubeconfig"))
}

func isMissing(path string) bool {
	_, err := os.Stat(path)
	return os.IsNotExist(err)
}

func (f *agentFlags) node(output agent.Output) (*agent.Node, error) {
	n := &agent.Node{Output: output, Report: f.report, Config: node.Config{
		Name: f.name, Kubeconfig: f.kubeconfig, BootstrapKubeconfig: f.bootstrap,
		NoClient: !f.rotateClient, NoServing: !f.rotateServing || f.certFile != "", Addresses: node.Addresses{Extra: f.extra},
		Lifetime: f.lifetime, Window: f.window, Keep: f.keep,
	}}
	n.KeyType, n.Keys = f.keys()
	n.Keys = f.withHostTPM(n.Keys)
	if isMissing(f.kubeconfigPath()) && f.bootstrap == "" && f.rotateClient {
		return nil, fmt.Errorf("there is no kubeconfig at %s; pass --bootstrap-kubeconfig to make one, or --kubeconfig", f.kubeconfigPath())
	}
	for _, source := range f.caFrom {
		n.CAFrom = append(n.CAFrom, trust.Source(source))
	}
	for _, kind := range f.types {
		n.Addresses.Types = append(n.Addresses.Types, corev1.NodeAddressType(kind))
	}
	for _, text := range f.cidrs {
		cidr, err := netip.ParsePrefix(text)
		if err != nil {
			return nil, fmt.Errorf("--address-cidr %q is not a CIDR; write it like 10.0.0.0/8", text)
		}
		n.Addresses.CIDRs = append(n.Addresses.CIDRs, cidr)
	}
	return n, nil
}
