package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/kubelet"
	"github.com/certrotor/certrotor/internal/pemfile"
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
		Use:   "status [PATH...]",
		Short: "Show certificates, who renews them, and why a CSR is stuck",
		Long: `Show certificates, who renews them, and why a CSR is stuck.

PATH is a PEM file, a kubeconfig, or a folder with any of those. It is safe beside a running
agent. The cluster is asked only when something is wrong, and only if there are credentials.

The exit code is 0 if all is well, 1 if this command failed, 2 if a valid
certificate needs attention, and 3 if one is missing or not valid.`,
		Example: `  certrotor status
  certrotor status /etc/kubernetes /var/lib/kubelet/pki
  certrotor status --kubeconfig admin.kubeconfig
  certrotor status ./pki -o json | jq -r '.certificates[].certificate.rotateAt'`,
		RunE: func(cmd *cobra.Command, args []string) error {
			path, err := f.path(args)
			if err != nil {
				return err
			}
			return f.run(cmd.Context(), cmd.OutOrStdout(), append([]string{path}, args[min(1, len(args)):]...))
		},
	}
	f.register(cmd.Flags())
	f.operator.register(cmd.Flags())
	cmd.Flags().StringVarP(&f.output, "output", "o", "text", "text or json")
	cmd.Flags().BoolVar(&f.offline, "offline", false, "never ask the cluster")
	return cmd
}

func (f *statusFlags) run(ctx context.Context, out io.Writer, paths []string) (err error) {
	asJSON, now := strings.EqualFold(f.output, "json"), time.Now()
	if !asJSON && !strings.EqualFold(f.output, "text") {
		return fmt.Errorf("--output %q is unknown; use text or json", f.output)
	}
	var findings []inspect.Finding
	for _, path := range paths {
		found, err := inspect.Path(path, now)
		if errors.Is(err, fs.ErrPermission) {
			return fmt.Errorf("%w; run this as the agent's user, or as root", err)
		} else if err != nil {
			return err
		}
		if err := f.diagnoseAll(ctx, path, found); err != nil {
			return err
		}
		findings = append(findings, slices.DeleteFunc(found, inspect.Finding.Unconfirmed)...)
	}
	// One agent's folder is shown in full, and anything wider as a table.
	asTable := len(findings) > 1 && (len(paths) > 1 || slices.ContainsFunc(findings, func(f inspect.Finding) bool { return f.Loose }))
	if asTable {
		findings = inspect.SoonestFirst(findings)
	}
	var code exitCode
	for _, finding := range findings {
		code = max(code, map[inspect.Health]exitCode{inspect.Attention: 2, inspect.Invalid: 3}[finding.Health])
	}
	if asJSON {
		err = printJSON(out, "certificates", findings)
	} else {
		_, err = io.WriteString(out, renderFindings(findings, asTable, now))
	}
	if err != nil || code == 0 {
		return err
	}
	return code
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

func renderFindings(findings []inspect.Finding, asTable bool, now time.Time) string {
	var blocks []string
	if asTable {
		blocks = append(blocks, certificateTable(findings, now))
	}
	for _, finding := range findings {
		if !asTable || finding.Health != inspect.Valid {
			blocks = append(blocks, renderFinding(finding, now))
		}
	}
	return strings.Join(blocks, "\n")
}

func certificateTable(findings []inspect.Finding, now time.Time) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "EXPIRES\tSTATE\tKIND\tFILE\tRENEWED BY")
	for _, f := range findings {
		c, kind, name := cmp.Or(f.Certificate, new(inspect.Certificate)), "leaf", f.Name
		if c.CA {
			kind = "CA"
		}
		if !f.Loose {
			name = cmp.Or(f.File, f.Secret, f.Name)
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", relative(c.NotAfter, now), f.Health, kind, oneLine(name), cmp.Or(f.RenewedBy, "-"))
	}
	_ = table.Flush()
	return text.String()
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
		if row("Renewer", f.RenewedBy); !c.RotateAt.IsZero() {
			row("Rotates", moment(c.RotateAt, now))
		}
		row("Expires", moment(c.NotAfter, now))
		if !c.LeafNotAfter.IsZero() {
			row("Chain", "an intermediate CA expires first; the leaf itself lasts until "+moment(c.LeafNotAfter, now))
		}
		if bar, today := lifetimeBar(c, now); !c.RotateAt.IsZero() {
			text += fmt.Sprintf("  Lifetime [%s]  = window, R rotation\n%*s now\n", bar, len("  Lifetime [^")+today, "^")
		}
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
