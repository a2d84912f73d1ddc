package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/manager"
)

// cleanerAdvice follows from kube-controller-manager's CSR cleaner.
const cleanerAdvice = "the cluster deletes a request an hour after its approval, so run this again within that hour, or without a time limit"

// Once is [Agent.Run] until every entry is right, stored and delivered.
//
// If ctx ends first, the error starts with its cause, and says what is missing.
// A pending request stays in the store for the next run. A certificate that is
// valid, and only due or unconfirmed, is then a warning and no error: an API
// outage must not keep a program from starting.
func (a *Agent) Once(ctx context.Context) error {
	for _, e := range *a.entries.Load() {
		if e.parts.Load() == nil && errors.Is(e.notOpen(), errSecondWriter) {
			a.Close()
			return e.notOpen()
		}
	}
	runCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	ended := make(chan error, 1)
	go func() { ended <- a.Run(runCtx) }()
	state := a.progress()
	for len(ended) == 0 && (state.required != nil || state.preferred != nil) && ctx.Err() == nil {
		wallclock.Sleep(ctx, 10*time.Millisecond)
		state = a.progress()
	}
	stop()
	if err := <-ended; err != nil {
		return err
	}
	unfinished := cmp.Or(state.required, state.preferred)
	if state.awaitsAnswer {
		unfinished = fmt.Errorf("%w; %s", unfinished, cleanerAdvice)
	}
	if state.required != nil {
		return errors.Join(fmt.Errorf("%w: %w", context.Cause(ctx), unfinished), state.failed)
	}
	if state.preferred != nil {
		a.log.Warn("the certificates are valid, but may be out of date", "why", unfinished)
	}
	return state.failed
}

// progress is what Once waits for, and what has failed for good.
type progress struct {
	required, preferred, failed error
	awaitsAnswer                bool
}

func (a *Agent) progress() (all progress) {
	for _, e := range *a.entries.Load() {
		one := e.progress(a)
		all.required = errors.Join(all.required, a.attribute(e, one.required))
		all.preferred = errors.Join(all.preferred, a.attribute(e, one.preferred))
		all.failed = errors.Join(all.failed, a.attribute(e, one.failed))
		all.awaitsAnswer = all.awaitsAnswer || one.awaitsAnswer
	}
	return all
}

func (e *entry) progress(a *Agent) progress {
	p := e.parts.Load()
	if p == nil {
		return progress{required: e.notOpen()}
	}
	state := progress{preferred: firstError(p.preferred), required: cmp.Or(firstError(p.readiness), firstError(p.required))}
	for _, c := range p.certificates {
		s := c.manager.Status()
		switch {
		case s.StoreErr != nil || s.Reason != "" && s.Reason != manager.Due && s.Reason != manager.Resumed:
			state.required = cmp.Or(state.required, fmt.Errorf("%s: %s", c.files.Prefix, s))
		case s.State != manager.Idle:
			state.preferred = cmp.Or(state.preferred, fmt.Errorf("%s: %s", c.files.Prefix, s))
		}
		// The manager's own check of a stored key may not have ended yet.
		if pair := c.manager.Current(); pair != nil && state.required == nil {
			state.required = keys.Check(pair.PrivateKey)
			if cas := a.cas.Load(); cas != nil && chain.Complete(pair, *cas, time.Now()) != pair {
				state.preferred = cmp.Or(state.preferred, fmt.Errorf("%s: its chain lacks an intermediate", c.files.Prefix))
			}
		}
		state.awaitsAnswer = state.awaitsAnswer || s.State == manager.Requesting && s.Stage != ""
	}
	if state.required == nil && p.delivery != nil {
		var finished bool
		if finished, state.failed = p.delivery.Finished(); !finished {
			state.required = errors.New("a hook has not succeeded yet")
		}
	}
	state.failed = cmp.Or(state.failed, firstError(p.final))
	return state
}
