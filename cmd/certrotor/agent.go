package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/agent/httpserver"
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
