package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"strings"

	"github.com/spf13/pflag"
)

type logFlags struct {
	format, level string
}

func (f *logFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.format, "log-format", "text", "text or json")
	flags.StringVar(&f.level, "log-level", "info", "debug, info, warn or error")
}

func (f *logFlags) logger(out io.Writer) (*slog.Logger, error) {
	var level slog.Level
	if level.UnmarshalText([]byte(f.level)) != nil {
		return nil, fmt.Errorf("--log-level %q is unknown; use debug, info, warn or error", f.level)
	}
	options := &slog.HandlerOptions{Level: level}
	switch strings.ToLower(f.format) {
	case "text":
		return slog.New(slog.NewTextHandler(out, options)), nil
	case "json":
		return slog.New(slog.NewJSONHandler(out, options)), nil
	}
	return nil, fmt.Errorf("--log-format %q is unknown; use text or json", f.format)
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
