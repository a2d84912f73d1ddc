package main

import (
	"context"
	"os"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/certrotor/certrotor/internal/wallclock"
)

// notifySystemd tells a Type=notify unit what /readyz would say.
func (d *daemon) notifySystemd(ctx context.Context) error {
	if os.Getenv("NOTIFY_SOCKET") == "" {
		return nil
	}
	notify := func(state string) {
		if _, err := systemd.SdNotify(false, state); err != nil {
			d.log.Warn("cannot notify systemd", "error", err)
		}
	}
	defer notify(systemd.SdNotifyStopping)
	for last := ""; ctx.Err() == nil; {
		state, pause := systemd.SdNotifyReady+"\nSTATUS=the certificates are valid", 10*time.Second
		if err := d.agent.Ready(); err != nil {
			state, pause = "STATUS="+oneLine(err.Error()), 100*time.Millisecond
		}
		if state != last {
			notify(state)
			last = state
		}
		wallclock.Sleep(ctx, pause)
	}
	return nil
}
