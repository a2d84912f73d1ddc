package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/agent/kubelet"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

const kubeletPoll = 10 * time.Second

var errSecondWriter = errors.New("the two would overwrite each other")

// yieldToKubelet keeps an entry from opening, and stops it, while a kubelet rotates one of its stores.
func yieldToKubelet(p *parts, log *slog.Logger, stores ...store.Config) error {
	stores = slices.DeleteFunc(stores, func(files store.Config) bool {
		return files.Prefix != node.ClientPrefix && files.Prefix != node.ServingPrefix
	})
	if len(stores) == 0 {
		return nil
	}
	warnings := make([]retry.Fault, len(stores))
	check := func() (refusal error) {
		k := kubelet.Using(stores[0].Dir)
		for i, files := range stores {
			err := secondWriter(k, files)
			// Settings alone may be those of a kubelet that no longer runs, and a certificate of ours bears that out.
			if err != nil && (k.PID != 0 || writerOf(files) != thisProgram) {
				refusal, err = errors.Join(refusal, err), nil
			}
			warnings[i].Set(err, func() {
				if err != nil {
					log.Warn("the certificate may get a second writer", "error", err)
				}
			})
		}
		return refusal
	}
	if err := check(); err != nil {
		return err
	}
	for _, files := range stores {
		if writerOf(files) == anotherProgram {
			log.Warn("taking over a certificate that another program wrote; if that is a kubelet, its own rotation must be off", "file", files.CurrentPath())
		}
	}
	p.tasks = append(p.tasks, func(ctx context.Context) error {
		for wallclock.Sleep(ctx, kubeletPoll) {
			if err := check(); err != nil {
				return err
			}
		}
		return nil
	})
	return nil
}

func secondWriter(k kubelet.Kubelet, files store.Config) error {
	setting, rotates := "rotateCertificates", k.RotatesClient
	if files.Prefix == node.ServingPrefix {
		setting, rotates = "serverTLSBootstrap", k.RotatesServing
	}
	if !rotates {
		return nil
	}
	return fmt.Errorf("%s also rotates %s, so %w; set %s: false for the kubelet and restart it, or give the agent another folder",
		k, files.CurrentPath(), errSecondWriter, setting)
}

type writer int

const (
	nobody writer = iota
	thisProgram
	anotherProgram
)

// writerOf says who wrote a store's current certificate.
func writerOf(files store.Config) writer {
	switch state, _ := store.Read(files); {
	case state.Current == nil:
		return nobody
	case state.Current.Received.IsZero():
		return anotherProgram
	}
	return thisProgram
}
