// Package httpserver serves probes and metrics within limits, so that no client
// can use up the process's memory or file descriptors.
package httpserver

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"
)

const (
	maxHeaderBytes = 16 << 10
	// transferTimeout limits the handshake, the whole request, and the answer.
	transferTimeout = 10 * time.Second
	idleTimeout     = time.Minute
	shutdownGrace   = 2 * time.Second
)

// Serve answers HTTP/1 on listener until ctx ends, and then lets open requests finish.
func Serve(ctx context.Context, log *slog.Logger, listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler: handler, ConnState: open.track, MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout: transferTimeout, WriteTimeout: transferTimeout, IdleTimeout: idleTimeout,
		// Anyone who can reach the port can cause a failed handshake.
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
	defer cancel()
	if err := server.Shutdown(grace); err != nil {
		_ = server.Close()
	}
	if err := <-failed; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// OK answers a probe.
func OK(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") }
