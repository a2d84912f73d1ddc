package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/store"
)

func newRenewCommand(a *app) *cobra.Command {
	var where pathFlags
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "renew [PATH]",
		Short: "Make a running agent rotate now, and wait for the result",
		Long: `Make a running agent or request rotate now, and wait for the result.

PATH is a folder, for every certificate in it, or one NAME-current.pem.

With ` + kubeadm.Dir + `, as root on a control-plane host, it renews kubeadm's certificates and
restarts the static pods that need it. That needs no agent, and works after they have expired.`,
		Example: `  certrotor renew
  certrotor renew ` + defaultDir() + `/kubelet-server-current.pem
  certrotor renew ` + kubeadm.Dir,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			path, err := where.path(args)
			if err != nil {
				return err
			}
			if disk.SamePath(path, kubeadm.Dir) || disk.SamePath(path, kubeadm.Dir+"/pki") {
				ctx, cancel := context.WithTimeout(cmd.Context(), cmp.Or(timeout, 15*time.Minute))
				defer cancel()
				return renewControlPlane(ctx, cmd.OutOrStdout(), a.log)
			}
			all, err := inspect.StoresAt(path)
			all = slices.DeleteFunc(all, isBundle)
			if err == nil && len(all) == 0 {
				err = fmt.Errorf("%s holds no certificate that an agent keeps; name its --cert-dir, or a NAME-current.pem in it", path)
			}
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), cmp.Or(timeout, 2*time.Minute))
			defer cancel()
			return renewAll(ctx, cmd.OutOrStdout(), keptNow(all))
		},
	}
	where.register(cmd.Flags())
	durationVar(cmd.Flags(), &timeout, "timeout", 0, "how long to wait (default: 2m, or 15m for a control plane)")
	return cmd
}

// renewAll works side by side, so that a stuck certificate holds up no other.
// It waits only a second longer than ctx for one whose mount hangs.
func renewAll(ctx context.Context, out io.Writer, all []store.Config) error {
	var mu sync.Mutex
	failures := make([]error, len(all))
	var renewing sync.WaitGroup
	for i, files := range all {
		failures[i] = errors.New("the folder of " + files.Prefix + " does not answer; check its mount")
		say := func(text string) {
			mu.Lock()
			defer mu.Unlock()
			_, _ = fmt.Fprintln(out, oneLine(files.Prefix+": "+text))
		}
		renewing.Go(func() {
			leaf, err := control.Renew(ctx, files, say)
			if err == nil {
				say("renewed, valid until " + leaf.NotAfter.Format(time.RFC3339))
			}
			mu.Lock()
			defer mu.Unlock()
			failures[i] = err
		})
	}
	waiting, stop := context.WithCancel(context.WithoutCancel(ctx))
	go func() { renewing.Wait(); stop() }()
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })
	<-waiting.Done()
	mu.Lock()
	defer mu.Unlock()
	return errors.Join(failures...)
}

func isBundle(files store.Config) bool {
	report := control.ReadReport(files)
	return report != nil && report.Kind == control.Bundle
}

// keptNow leaves out the certificates that no agent keeps, unless that is all of them.
func keptNow(all []store.Config) []store.Config {
	if !slices.ContainsFunc(all, control.Running) {
		return all
	}
	return slices.DeleteFunc(all, func(files store.Config) bool { return !control.Running(files) })
}
