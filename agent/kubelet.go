package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/kubelet"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

const kubeletPoll = 10 * time.Second

var errSecondWriter = errors.New("the two would overwrite each other")

// yieldToKubelet keeps an entry from opening, and stops it, while a kubelet rotates one of its stores.
func (in *instance) yieldToKubelet(log *slog.Logger, stores ...store.Config) error {
	stores = slices.DeleteFunc(stores, func(files store.Config) bool {
		return files.Prefix != node.ClientPrefix && files.Prefix != node.ServingPrefix
	})
	if len(stores) == 0 {
		return nil
	}
	var condition atomic.Pointer[health.Condition]
	check := func() (refusal error) {
		var doubt error
		k := kubelet.Using(stores[0].Dir)
		for _, files := range stores {
			// Settings alone may be those of a kubelet that no longer runs, and a certificate of ours bears that out.
			if err := secondWriter(k, files); err != nil && k.PID == 0 && writerOf(files) == thisProgram {
				doubt = errors.Join(doubt, err)
			} else {
				refusal = errors.Join(refusal, err)
			}
		}
		now := health.Check(health.SoleWriter, health.Attention, "KubeletMayRotate", doubt)
		if before := condition.Swap(&now); before == nil || *before != now {
			if in.noteChange(); doubt != nil {
				log.Warn("the certificate may get a second writer", "error", doubt)
			}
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
	in.add(&part{conditions: func() health.Conditions { return health.Conditions{*condition.Load()} }, run: func(ctx context.Context) error {
		for wallclock.Sleep(ctx, kubeletPoll) {
			if err := check(); err != nil {
				return err
			}
		}
		return nil
	}})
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
