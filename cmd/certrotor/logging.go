package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync/atomic"

	"github.com/spf13/pflag"
)

type logFlags struct {
	format, level string
}

func (f *logFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.format, "log-format", "text", "text or json")
	flags.StringVar(&f.level, "log-level", "info", "debug, info, warn or error")
}

type logSettings struct {
	level slog.Level
	json  bool
}

func (f *logFlags) parse() (s logSettings, err error) {
	if err := s.level.UnmarshalText([]byte(f.level)); err != nil {
		return s, fmt.Errorf("--log-level %q is unknown; use debug, info, warn or error", f.level)
	}
	s.json = strings.EqualFold(f.format, "json")
	if !s.json && !strings.EqualFold(f.format, "text") {
		return s, fmt.Errorf("--log-format %q is unknown; use text or json", f.format)
	}
	return s, nil
}

// setLogging also changes the loggers that have been made from a.log.
func (a *app) setLogging(f logFlags) error {
	settings, err := f.parse()
	if err == nil {
		a.handler.settings.Store(&settings)
	}
	return err
}

// A switchedHandler lets a configuration file change the level and the format.
type switchedHandler struct {
	settings   *atomic.Pointer[logSettings]
	text, json slog.Handler
}

func newSwitchedHandler(out io.Writer) switchedHandler {
	return switchedHandler{new(atomic.Pointer[logSettings]), slog.NewTextHandler(out, nil), slog.NewJSONHandler(out, nil)}
}

func (h switchedHandler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= h.settings.Load().level
}

func (h switchedHandler) Handle(ctx context.Context, record slog.Record) error {
	if h.settings.Load().json {
		return h.json.Handle(ctx, record)
	}
	return h.text.Handle(ctx, record)
}

func (h switchedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return switchedHandler{h.settings, h.text.WithAttrs(attrs), h.json.WithAttrs(attrs)}
}

func (h switchedHandler) WithGroup(name string) slog.Handler {
	return switchedHandler{h.settings, h.text.WithGroup(name), h.json.WithGroup(name)}
}

// atDebugLevel demotes client-go's messages, which repeat errors that certrotor
// reports itself. It drops the verbose ones, which can hold whole API objects.
type atDebugLevel struct{ slog.Handler }

func (h atDebugLevel) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelInfo && h.Handler.Enabled(ctx, slog.LevelDebug)
}

func (h atDebugLevel) Handle(ctx context.Context, record slog.Record) error {
	if !h.Enabled(ctx, record.Level) {
		return nil
	}
	record.Level = slog.LevelDebug
	return h.Handler.Handle(ctx, record)
}

func (h atDebugLevel) WithAttrs(attrs []slog.Attr) slog.Handler {
	return atDebugLevel{h.Handler.WithAttrs(attrs)}
}

func (h atDebugLevel) WithGroup(name string) slog.Handler {
	return atDebugLevel{h.Handler.WithGroup(name)}
}
