package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/trust"
)

func newDemoCommand(a *app) *cobra.Command {
	var verbose bool
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch the agent work, with no cluster",
		Long: `Watch the agent bootstrap, follow its addresses, rotate and move to a new CA, in about 15 seconds.

The real agent runs against a fake cluster on loopback, in a temporary folder.`,
		Example: "  certrotor demo\n  certrotor demo --verbose",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			log := slog.New(slog.DiscardHandler)
			if verbose {
				log = a.log
			}
			return runDemo(cmd.Context(), cmd.OutOrStdout(), log)
		},
	}
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "also show the agent's log")
	return cmd
}

func runDemo(ctx context.Context, out io.Writer, log *slog.Logger) error {
	dir, err := os.MkdirTemp("", "certrotor-demo")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	api, apiErr := net.Listen("tcp", "127.0.0.1:0")
	serving, servingErr := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(apiErr, servingErr); err != nil {
		return fmt.Errorf("the demo needs two ports on loopback: %w", err)
	}
	cluster := fake.New(fake.Config{})
	cluster.SetAddresses(demoNode)
	server := cluster.Serve(api)
	defer server.Close()

	_ = serving.Close() // The agent opens this port itself.
	host := agent.Node{Output: agent.Output{Serve: serving.Addr().String()}, Report: true, CAFrom: []trust.Source{trust.Source("file:" + filepath.Join(dir, demoBundle))}}
	host.Name, host.Kubeconfig, host.BootstrapKubeconfig = demoNode, filepath.Join(dir, "kubeconfig"), filepath.Join(dir, "bootstrap.kubeconfig")
	s := story{out: out, start: time.Now(), cluster: cluster, server: server, dir: dir, addr: serving.Addr().String(), kubeconfig: host.Kubeconfig}
	if err := errors.Join(s.write("bootstrap.kubeconfig", server.BootstrapKubeconfig()), s.write(demoBundle, cluster.CABundle())); err != nil {
		return err
	}
	running, err := agent.New(agent.Config{Dir: dir, Node: &host, Logger: log})
	if err != nil {
		return err
	}
	ctx, stop := context.WithTimeoutCause(ctx, time.Minute, errors.New("a minute has passed"))
	defer stop()
	return runTasks(ctx,
		running.Run,
		func(ctx context.Context) error { defer stop(); return s.tell(ctx) },
	)
}
