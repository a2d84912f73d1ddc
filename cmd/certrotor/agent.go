package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/agent/httpserver"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/trust"
)

// An agentCommand puts the command line, the environment and the configuration file together.
type agentCommand struct {
	app *app
	// flags and given are what the command line and the environment said.
	flags      agentFlags
	given      *pflag.FlagSet
	configPath string
	check      bool
}

func newAgentCommand(a *app) *cobra.Command {
	c := agentCommand{app: a}
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Keep this host's certificates valid",
		Long: `Keep this node's client and serving certificates valid.

The agent trades a bootstrap token for a client certificate, writes --kubeconfig,
and asks for a serving certificate for the addresses of its Node. It asks again
when they change, and when a certificate is due.

With --config it also keeps any number of other certificates and CA bundles. The
file is YAML, and its keys are the flags' names. SIGHUP applies an edit.

  bootstrap-kubeconfig: /etc/certrotor/bootstrap.kubeconfig
  certificates:    # each has the flags of request
    - {name: db, signer: example.com/internal, usage: server auth, dns: db.example.com}
  trust:           # each has the flags of trust
    - {from: "configmap:kube-system/ca-bundle/ca.crt", to: "file:/etc/db/ca.crt"}

With --tls-cert-file it follows a pair that something else writes, and needs no cluster.`,
		Example: `  # Bootstrap, and keep both certificates in ` + defaultDir() + `
  certrotor agent --bootstrap-kubeconfig bootstrap.kubeconfig

  # Hand the serving certificate to nginx
  certrotor agent --out-dir /etc/nginx/tls --pid-file /run/nginx.pid

  # Check a file before a reload
  certrotor agent --config /etc/certrotor/config.yaml --check

  # Serve a mounted Secret to the clients of one CA
  certrotor agent --tls-cert-file tls.crt --tls-private-key-file tls.key --client-ca-file ca.crt --serve :8443`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.run(cmd.Context(), cmd.OutOrStdout()) },
	}
	c.given = cmd.Flags()
	c.given.StringVar(&c.configPath, "config", "", "YAML `file` with these flags, and with further certificates and CA bundles")
	c.given.BoolVar(&c.check, "check", false, "validate the flags and the file, and exit without a write")
	c.flags.register(c.given)
	return cmd
}

// agentSettings are one reading of the flags and the file.
type agentSettings struct {
	agentFlags
	logging logFlags
	file    *configFile
	config  agent.Config
}

// read validates all that it can without a write.
func (c *agentCommand) read() (s *agentSettings, err error) {
	s = &agentSettings{file: new(configFile)}
	flags := s.flagSet()
	s.agentFlags, s.logging = c.flags, c.app.logging
	if c.configPath != "" {
		// The first reading also checks the values that are overridden.
		if _, err := readConfigFile(c.configPath, new(agentSettings).flagSet(), nil); err != nil {
			return nil, err
		}
		if s.file, err = readConfigFile(c.configPath, flags, c.given.Changed); err != nil {
			return nil, err
		}
	}
	s.askedToRotateServing = s.rotateServing && (flags.Changed(rotateServingFlag) || c.given.Changed(rotateServingFlag))
	if s.config, err = s.agentConfig(s.file); err == nil {
		err = s.config.Validate()
	}
	if err == nil {
		err = checkAddresses(s.metrics, s.config, func(httpserver.Address) error { return nil })
	}
	if err == nil {
		_, err = s.logging.parse()
	}
	return s, s.file.locate(err)
}

func (s *agentSettings) flagSet() *pflag.FlagSet {
	flags := new(pflag.FlagSet)
	s.register(flags)
	s.logging.register(flags)
	return flags
}

func (c *agentCommand) run(ctx context.Context, out io.Writer) error {
	var d daemon
	if c.configPath != "" {
		hangups := make(chan os.Signal, 1)
		signal.Notify(hangups, syscall.SIGHUP)
		defer signal.Stop(hangups)
		d.hangups, d.reload = hangups, c.reload
	}
	s, err := c.read()
	if err != nil {
		return err
	}
	if c.check {
		return s.checkFiles(out)
	}
	if err := s.openHostKey(); err != nil {
		return err
	}
	d.daemonFlags, d.log = s.daemonFlags, c.app.log
	if err := c.app.setLogging(s.logging); err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50) // Every host runs an agent, and its garbage outweighs what it keeps.
	}
	if s.kubeadm != "" {
		return kubeadm.UntilReset(ctx, d.log, func(ctx context.Context) error { return d.run(ctx, s.config) })
	}
	return d.run(ctx, s.config)
}

func (c *agentCommand) reload(apply func(agent.Config, daemonFlags) error) error {
	s, err := c.read()
	if err != nil {
		return err
	}
	if err := s.openHostKey(); err != nil {
		return err
	}
	if err := apply(s.config, s.daemonFlags); err != nil {
		return s.file.locate(err)
	}
	return c.app.setLogging(s.logging)
}

func (s *agentSettings) openHostKey() (err error) {
	if s.hostKey != "" {
		s.config.Node.HostKey, err = openHostKey(s.hostKey, hostkey.LoadOrCreate)
	}
	return err
}

// checkFiles also reads the credentials and tries the addresses, which a running agent would wait for.
func (s *agentSettings) checkFiles(out io.Writer) error {
	if s.hostKey != "" {
		if _, err := openHostKey(s.hostKey, hostkey.Load); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for i, certificate := range s.config.Certificates {
		if certificate.Credentials == nil {
			continue
		}
		if _, err := certificate.Credentials.RESTConfig(); err != nil {
			return s.file.locate(&agent.EntryError{Index: i, Err: err})
		}
	}
	if err := checkAddresses(s.metrics, s.config, httpserver.Address.CheckHost); err != nil {
		return s.file.locate(err)
	}
	_, err := fmt.Fprintln(out, "the configuration is valid")
	return err
}

// checkAddresses refuses an address that is malformed, that overlaps another, or that fails check.
func checkAddresses(monitor monitorFlags, config agent.Config, check func(httpserver.Address) error) error {
	var taken []httpserver.Address
	claim := func(flag, text string) error {
		if text == "" {
			return nil
		}
		address, err := httpserver.ParseAddress(text)
		if err == nil && slices.ContainsFunc(taken, address.Overlaps) {
			err = errors.New("another address in this configuration has that port")
		} else if err == nil {
			taken, err = append(taken, address), check(address)
		}
		if err != nil {
			return fmt.Errorf("--%s %q: %w; give it a free host:port of this machine", flag, text, err)
		}
		return nil
	}
	err := claim("metrics-addr", monitor.addr)
	if config.Node != nil {
		err = cmp.Or(err, claim("serve", config.Node.Output.Serve))
	}
	if config.KeyPair != nil {
		err = cmp.Or(err, claim("serve", config.KeyPair.Output.Serve))
	}
	for i, certificate := range config.Certificates {
		if problem := claim("serve", certificate.Output.Serve); problem != nil && err == nil {
			err = &agent.EntryError{Index: i, Err: problem}
		}
	}
	return err
}

const rotateServingFlag = "rotate-server-certificates"

// agentFlags are also the top level of the configuration file.
type agentFlags struct {
	certificateFlags
	outputFlags
	daemonFlags
	name, kubeconfig, bootstrap string
	hostKey, kubeadm            string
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
	flags.StringVar(&f.kubeadm, "kubeadm", "", "keep the kubelet's certificates, and kubeadm's with this program `file`; certrotor adopt sets it")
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
	fallback := operatorFlags{kubeconfig: f.kubeconfig}.credentials()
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
	inCluster := f.kubeconfig != "" || f.kubeadm != "" || f.bootstrap != "" || f.hostKey != "" || f.report || len(f.caFrom) > 0
	switch {
	case f.certFile != "":
		return inCluster
	case !hasEntries || f.hasOutput():
		return true
	case !f.rotateClient && !f.rotateServing:
		return false
	}
	return inCluster || f.name != "" || len(f.types)+len(f.cidrs)+len(f.extra) > 0 || !disk.IsMissing(f.kubeconfigPath())
}

func (f *agentFlags) kubeconfigPath() string {
	return cmp.Or(f.kubeconfig, filepath.Join(f.dir, "kubeconfig"))
}

func (f *agentFlags) node(output agent.Output) (*agent.Node, error) {
	n := &agent.Node{Output: output, Report: f.report, Kubeadm: f.kubeadm, Config: node.Config{
		Name: f.name, Kubeconfig: f.kubeconfig, BootstrapKubeconfig: f.bootstrap,
		NoClient: !f.rotateClient, NoServing: !f.rotateServing || f.certFile != "", Addresses: node.Addresses{Extra: f.extra},
		Lifetime: f.lifetime, Window: f.window, Keep: f.keep,
	}}
	n.KeyType, n.Keys = f.keys()
	n.Keys = f.withHostTPM(n.Keys)
	if disk.IsMissing(f.kubeconfigPath()) && f.bootstrap == "" && f.kubeadm == "" && f.rotateClient {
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
