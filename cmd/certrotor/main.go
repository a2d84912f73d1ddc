// Certrotor keeps a host's certificates valid through the Kubernetes
// CertificateSigningRequest API. Run "certrotor --help" for its commands.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unicode"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the program at once.
	context.AfterFunc(ctx, stop)
	err := newRootCommand(klog.SetSlogLogger).ExecuteContext(ctx)
	if exit, ok := errors.AsType[exitCode](err); ok {
		os.Exit(int(exit))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "certrotor:", oneLine(err.Error()))
		os.Exit(1)
	}
}

// An exitCode ends the program without a further message.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

// An app is what all commands share. It is ready when a command runs.
type app struct {
	log *slog.Logger
	// logging is from the command line and the environment.
	logging logFlags
	handler switchedHandler
}

// newRootCommand passes the logger for client-go's own messages to setLibraryLog.
func newRootCommand(setLibraryLog func(*slog.Logger)) *cobra.Command {
	var a app
	root := &cobra.Command{
		Use:   "certrotor",
		Short: "Keep a host's certificates valid through the Kubernetes CSR API",
		Long: `certrotor keeps a host's certificates valid through the Kubernetes
CertificateSigningRequest API.

Every flag can also come from the environment: --cert-dir is CERTROTOR_CERT_DIR.
Put each value of a repeatable flag on a line of its own.`,
		Example:       "  certrotor demo",
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if err := flagsFromEnvironment(cmd.Flags()); err != nil {
				return err
			}
			trimLists(cmd.Flags())
			if err := checkPaths(cmd.Flags()); err != nil {
				return err
			}
			a.handler = newSwitchedHandler(cmd.ErrOrStderr())
			a.log = slog.New(a.handler)
			if err := a.setLogging(a.logging); err != nil {
				return err
			}
			setLibraryLog(slog.New(atDebugLevel{a.handler}))
			return checkRepeats(cmd.Flags(), a.log)
		},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	a.logging.register(root.PersistentFlags())
	root.AddCommand(
		newDemoCommand(&a),
		newAgentCommand(&a),
		newStatusCommand(),
		newRequestCommand(&a),
		newRenewCommand(&a),
		newAdoptCommand(&a),
		newRolloverCommand(&a),
		newFleetCommand(&a),
		newVersionCommand(),
		newTrustCommand(&a),
		newApproveCommand(&a),
		newSignCommand(&a),
		newHostsCommand(),
		newSimulateCommand(),
	)
	noticeRepeats(root)
	return root
}

// version comes from the module's version or the checkout's tag, which the Go tool records.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  certrotor version",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "certrotor %s %s %s/%s\n", version(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
			return err
		},
	}
}

// A task works until ctx ends, and then returns nil.
type task func(ctx context.Context) error

// runTasks runs tasks side by side. The first error ends the others.
func runTasks(ctx context.Context, tasks ...task) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, run := range tasks {
		group.Go(func() error { return run(ctx) })
	}
	return group.Wait()
}

// background runs a task until stop is called, and logs its error.
func background(ctx context.Context, log *slog.Logger, run task) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(ctx); err != nil {
			log.Error("a background task has failed", "error", err)
		}
	})
	return func() { cancel(); running.Wait() }
}

// oneLine makes text from a user or the cluster safe to print: line breaks
// become semicolons, and whatever else could steer a terminal is escaped.
func oneLine(text string) string {
	var safe strings.Builder
	for _, r := range strings.TrimSpace(text) {
		switch {
		case r == '\n':
			safe.WriteString("; ")
		case unicode.IsPrint(r):
			safe.WriteRune(r)
		default:
			safe.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return safe.String()
}

// printJSON prints a list as the one field of an object, which leaves room for more fields.
func printJSON[T any](out io.Writer, field string, list []T) error {
	return encodeJSON(out, map[string][]T{field: list})
}

func encodeJSON[T any](out io.Writer, value T) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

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
