package fake

import (
	"context"
	"errors"
)

// A Call is one API request, as [Config.Fault] sees it.
type Call struct {
	User string
	// Verb is create, get, list, watch, update, patch or delete.
	Verb string
	// Resource is certificatesigningrequests or nodes.
	Resource string
}

var (
	// ErrLostReply, from [Config.Fault], carries the call out and then fails it.
	ErrLostReply = errors.New("the connection broke before the reply")
	// ErrSilence, from [Config.Fault], makes the call hang until its context ends.
	ErrSilence = errors.New("the connection is silent")
)

// serve runs one call under the Cluster's lock, after its scripted fault.
func serve[R any](ctx context.Context, c *Cluster, call Call, handle func() (R, error)) (result R, err error) {
	c.mu.Lock()
	fault := c.config.Fault
	c.mu.Unlock()
	if err = ctx.Err(); err == nil && fault != nil {
		err = fault(call)
	}
	if errors.Is(err, ErrSilence) {
		<-ctx.Done()
		return result, ctx.Err()
	}
	if err != nil && !errors.Is(err, ErrLostReply) {
		return result, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		_, _ = handle()
		return result, err
	}
	return handle()
}
