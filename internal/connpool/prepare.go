package connpool

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"net/url"
)

// Prepare starts to connect to a Target that requests are about to go to, so that
// the dial overlaps other work. It sends no token and no API request.
func (t *Transport) Prepare(target Target) {
	p, err := newPool(target, t.dial)
	if err != nil {
		return // The first request reports it.
	}
	p.dialAhead()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.prepared.closeIdle()
	t.prepared = p
}

// An earlyDial opens a pool's first connection before there is a request for it.
type earlyDial struct {
	cancel context.CancelFunc
	// ended has the dial's error as its cause, or context.Canceled if there was none.
	ended context.Context
}

// dialAhead sends "OPTIONS *", HTTP's no-op, because net/http pools only the connections
// that a request has opened. Go's HTTP server answers it ahead of the API's handlers.
func (p *pool) dialAhead() {
	ctx, cancel := context.WithTimeout(context.Background(), 3*ConnectTimeout)
	ended, end := context.WithCancelCause(context.Background())
	p.early = &earlyDial{cancel, ended}
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { end(nil) }})
	noOp := &http.Request{Method: http.MethodOptions, URL: &url.URL{Scheme: p.server.Scheme, Host: p.server.Host, Opaque: "*"}, Header: http.Header{}}
	go func() {
		defer cancel()
		response, err := p.transport.RoundTrip(noOp.WithContext(ctx))
		if end(err); err == nil {
			_ = response.Body.Close()
		}
	}()
}

// await keeps a request from opening a second connection. One that had to wait shares the dial's failure.
func (d *earlyDial) await(ctx context.Context) error {
	if d == nil || d.ended.Err() != nil {
		return nil
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-d.ended.Done():
	}
	if err := context.Cause(d.ended); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}
