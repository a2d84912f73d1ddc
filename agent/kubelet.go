package agent

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/certrotor/certrotor/internal/agent/kubelet"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store"
)

const kubeletPoll = time.Minute

// watchForKubelet names a kubelet that rotates the certificates in p, which are the node's.
func watchForKubelet(p *parts, dir string, log *slog.Logger) {
	var rival atomic.Pointer[kubelet.Kubelet]
	rival.Store(new(kubelet.Kubelet))
	var carriesOn bool
	for _, c := range p.certificates {
		carriesOn = carriesOn || c.manager.Status().Certificate != nil
		c.problems = append(c.problems, func() error {
			// Settings alone may be those of a kubelet that no longer runs, so they only reach the log.
			if k := rival.Load(); k.PID != 0 {
				return secondWriter(*k, c)
			}
			return nil
		})
	}
	p.tasks = append(p.tasks, func(ctx context.Context) error {
		if carriesOn {
			warnOfTakeover(p.certificates, log)
		} else {
			wallclock.Sleep(ctx, time.Second) // A bootstrap comes first.
		}
		faults := make([]retry.Fault, len(p.certificates))
		for ctx.Err() == nil {
			rival.Store(new(kubelet.Using(dir)))
			for i, c := range p.certificates {
				err := secondWriter(*rival.Load(), c)
				faults[i].Set(err, func() {
					if err != nil {
						log.Warn("the certificate has a second writer", "certificate", c.name, "error", err)
					}
				})
			}
			wallclock.Sleep(ctx, kubeletPoll)
		}
		return nil
	})
}

func secondWriter(k kubelet.Kubelet, c *certificate) error {
	setting, rotates := "rotateCertificates", k.RotatesClient
	if c.name == servingName {
		setting, rotates = "serverTLSBootstrap", k.RotatesServing
	}
	if !rotates {
		return nil
	}
	return fmt.Errorf("%s also rotates %s, so the two overwrite each other; set %s: false for the kubelet and restart it, or give the agent another folder",
		k, c.files.CurrentPath(), setting)
}

// warnOfTakeover covers a kubelet of which neither the process nor the settings can be seen.
func warnOfTakeover(certificates []*certificate, log *slog.Logger) {
	for _, c := range certificates {
		if state, _ := store.Read(c.files); state.Current != nil && state.Current.Received.IsZero() {
			log.Warn("taking over a certificate that another program wrote; if that is a kubelet, its own rotation must be off",
				"certificate", c.name, "file", c.files.CurrentPath())
		}
	}
}
