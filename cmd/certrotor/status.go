package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/keys/tpm"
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
