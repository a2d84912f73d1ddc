package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/agent/kubelet"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

type statusFlags struct {
	pathFlags
	operator operatorFlags
	output   string
	offline  bool
}

func newStatusCommand() *cobra.Command {
	var f statusFlags
	cmd := &cobra.Command{
		Use:   "status [PATH]",
		Short: "Show certificates, when they rotate, and why a request is stuck",
		Long: `Show certificates, when they rotate, and why a request is stuck.

PATH is an agent's or a kubelet's folder, or a PEM file. It is safe beside a running
agent. The cluster is asked only when something is wrong, and only if there are credentials.

The exit code is 0 if all is well, 1 if this command failed, 2 if a valid
certificate needs attention, and 3 if one is missing or not valid.`,
		Example: `  certrotor status
  certrotor status --kubeconfig admin.kubeconfig
  certrotor status ./pki -o json | jq -r '.certificates[].certificate.rotateAt'`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			path, err := f.path(args)
			if err != nil {
				return err
			}
			return f.run(cmd.Context(), cmd.OutOrStdout(), path)
		},
	}
	f.register(cmd.Flags())
	f.operator.register(cmd.Flags())
	cmd.Flags().StringVarP(&f.output, "output", "o", "text", "text or json")
	cmd.Flags().BoolVar(&f.offline, "offline", false, "never ask the cluster")
	return cmd
}

func (f *statusFlags) run(ctx context.Context, out io.Writer, path string) error {
	asJSON, now := strings.EqualFold(f.output, "json"), time.Now()
	if !asJSON && !strings.EqualFold(f.output, "text") {
		return fmt.Errorf("--output %q is unknown; use text or json", f.output)
	}
	findings, err := inspectPath(path, now)
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run this as the agent's user", err)
	} else if err != nil {
		return err
	}
	if err := f.diagnoseAll(ctx, path, findings); err != nil {
		return err
	}
	findings = slices.DeleteFunc(findings, inspect.Finding.Unconfirmed)
	var code exitCode
	for _, finding := range findings {
		code = max(code, map[inspect.Health]exitCode{inspect.Attention: 2, inspect.Invalid: 3}[finding.Health])
	}
	if asJSON {
		err = printJSON(out, "certificates", findings)
	} else {
		_, err = io.WriteString(out, renderFindings(findings, now))
	}
	if err != nil || code == 0 {
		return err
	}
	return code
}

func inspectPath(path string, now time.Time) (findings []inspect.Finding, err error) {
	all, err := storesAt(path)
	if err != nil {
		return nil, err
	}
	for _, files := range all {
		finding, err := inspect.Store(files, now)
		if err != nil {
			return nil, err
		}
		findings = append(findings, finding)
	}
	if _, oneFile := store.Named(path); oneFile {
		return findings, nil
	} else if len(findings) > 0 {
		return inspect.WithKubelet(path, findings), nil
	}
	finding, err := inspect.File(path, tpm.Device{}, now)
	return []inspect.Finding{finding}, err
}

// diagnoseAll fails only for credentials that the user named.
func (f *statusFlags) diagnoseAll(ctx context.Context, path string, findings []inspect.Finding) error {
	if files, oneFile := store.Named(path); oneFile {
		path = files.Dir
	}
	connect := sync.OnceValues(func() (*rest.Config, error) { return f.credentials(path) })
	var asking errgroup.Group
	asking.SetLimit(16)
	for i := range findings {
		if f.offline || !findings[i].NeedsDiagnosis() {
			continue
		}
		asking.Go(func() error {
			config, err := connect()
			if err != nil {
				return err
			}
			return findings[i].Diagnose(ctx, config)
		})
	}
	err := asking.Wait()
	if f.operator == (operatorFlags{}) {
		return nil
	}
	return err
}

func (f *statusFlags) credentials(dir string) (*rest.Config, error) {
	if f.operator == (operatorFlags{}) {
		for _, file := range []string{filepath.Join(dir, "kubeconfig"), kubelet.Using(dir).Kubeconfig} {
			if config, err := nodeCredentials(dir, file); err == nil {
				return config, nil
			}
		}
	}
	return f.operator.restConfig()
}

// nodeCredentials takes only the server from a node's kubeconfig. The agent's
// user writes that file, and must not make root run a plugin or send a token.
func nodeCredentials(dir, path string) (*rest.Config, error) {
	file, err := kubeconfig.Read(path)
	if err != nil {
		return nil, err
	}
	config, err := file.Anonymous()
	if err != nil {
		return nil, err
	}
	config.CertFile = store.Config{Dir: dir, Prefix: node.ClientPrefix}.CurrentPath()
	config.KeyFile = config.CertFile
	// A key in a TPM fails here, so that the operator's own credentials are used.
	_, err = pemfile.LoadPair(config.CertFile, config.KeyFile)
	return config, err
}

func renderFindings(findings []inspect.Finding, now time.Time) string {
	var blocks []string
	for _, finding := range findings {
		blocks = append(blocks, renderFinding(finding, now))
	}
	return strings.Join(blocks, "\n")
}

func renderFinding(f inspect.Finding, now time.Time) string {
	text := fmt.Sprintf("%s: %s\n", oneLine(f.Name), f.Health)
	row := func(label, value string) {
		if value != "" {
			text += fmt.Sprintf("  %-9s%s\n", label, oneLine(value))
		}
	}
	for _, problem := range f.Problems {
		row("Problem", problem)
	}
	row("Secret", f.Secret)
	if c := f.Certificate; c != nil {
		row("Subject", c.Subject)
		row("Names", strings.Join(c.Names, ", "))
		row("Issuer", c.Issuer)
		row("Key", c.Key)
		row("Starts", moment(c.NotBefore, now))
		row("Rotates", moment(c.RotateAt, now))
		row("Expires", moment(c.NotAfter, now))
		if !c.LeafNotAfter.IsZero() {
			row("Chain", "an intermediate CA expires first; the leaf itself lasts until "+moment(c.LeafNotAfter, now))
		}
		bar, today := lifetimeBar(c, now)
		text += fmt.Sprintf("  Lifetime [%s]  = window, R rotation\n%*s now\n", bar, len("  Lifetime [^")+today, "^")
	}
	if f.Pending != nil {
		row("Request", f.Pending.Request+", since "+moment(f.Pending.Since, now))
	}
	if f.Agent != nil && f.Agent.Running {
		row("Agent", "running; "+f.Agent.Summary)
	} else if f.Agent != nil {
		row("Agent", "not running; at "+f.Agent.Updated.Format(time.RFC3339)+" it said: "+f.Agent.Summary)
	}
	for _, d := range f.Diagnoses {
		row("Why", d.Detail)
		row("To do", d.Cure)
	}
	if f.Pending != nil && len(f.Diagnoses) == 0 {
		row("Hint", "pass --kubeconfig to ask the cluster about the request")
	}
	return text
}

func moment(at, now time.Time) string {
	if at.After(now) {
		return fmt.Sprintf("%s (in %s)", at.UTC().Format(time.RFC3339), duration.HumanDuration(at.Sub(now)))
	}
	return fmt.Sprintf("%s (%s ago)", at.UTC().Format(time.RFC3339), duration.HumanDuration(now.Sub(at)))
}

// lifetimeBar returns the bar, and now's column in it: -1 or its length if now is outside the lifetime.
func lifetimeBar(c *inspect.Certificate, now time.Time) (bar []byte, today int) {
	const width = 40
	column := func(at time.Time) int {
		span := max(1, c.NotAfter.UnixMilli()-c.NotBefore.UnixMilli())
		return int(min(max((at.UnixMilli()-c.NotBefore.UnixMilli())*width/span, 0), width-1))
	}
	bar = []byte(strings.Repeat("-", width))
	for i := column(c.WindowStart); i < column(c.WindowEnd); i++ {
		bar[i] = '='
	}
	bar[column(c.RotateAt)] = 'R'
	switch {
	case now.Before(c.NotBefore):
		return bar, -1
	case now.After(c.NotAfter):
		return bar, width
	}
	return bar, column(now)
}

// pathFlags find the certificates for status and renew.
type pathFlags struct {
	dir, configPath string
	given           *pflag.FlagSet
}

func (f *pathFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.dir, "cert-dir", defaultDir(), "`folder` to use when there is no PATH")
	flags.StringVar(&f.configPath, "config", "", "take that folder from the agent's configuration `file`")
	f.given = flags
}

func (f *pathFlags) path(args []string) (string, error) {
	if len(args) > 0 {
		return args[0], nil
	}
	if f.configPath == "" || f.given.Changed("cert-dir") {
		return f.dir, nil
	}
	var settings agentSettings
	_, err := readConfigFile(f.configPath, settings.flagSet(), nil)
	return settings.dir, err
}

// storesAt returns the certificates in a folder, the one that a current file belongs to, or none for any other file.
func storesAt(path string) ([]store.Config, error) {
	all, err := findStores(path)
	for i := range all {
		all[i].Keys = tpm.Device{} // It decodes any TPM's keys, and touches none.
	}
	return all, err
}

func findStores(path string) ([]store.Config, error) {
	if files, ok := store.Named(path); ok {
		return []store.Config{files}, nil
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, fmt.Errorf("%w; name the agent's --cert-dir", err)
	}
	if !info.IsDir() {
		return nil, nil
	}
	return control.Find(path)
}
