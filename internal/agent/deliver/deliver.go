// Package deliver hands a certificate to other programs: as separate files, and
// with hooks after each change. It follows the certificate, and never holds it up.
package deliver

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/keys"
)

// A Source is a manager, or a key pair from files.
type Source interface {
	Current() *tls.Certificate
	Changed() <-chan struct{}
}

// Config describes a delivery.
type Config struct {
	Source Source
	// Name, such as "serving", is one of the hooks' facts.
	Name string
	// CertFile and KeyFile are where the Source keeps the pair, if in files. Without Dir, hooks are pointed there.
	CertFile, KeyFile string
	// Keys decodes a key in CertFile that is not a plain one.
	Keys keys.Provider

	// Dir, if set, gets tls.crt and tls.key with this Mode and, if set, this numeric Group.
	Dir   string
	Mode  fs.FileMode
	Group *int

	Hooks []Hook
	// Timeout limits each try of a hook, and Retries the tries after the first.
	Timeout time.Duration
	Retries int
	// Marker, if set, is a file that keeps hooks from running again after a restart.
	Marker string

	Logger *slog.Logger
}

// A Delivery is safe for concurrent use.
type Delivery struct {
	config Config
	lock   *disk.Lock
	// written is the pair in the files.
	written  latest.Value[tls.Certificate]
	writeErr latest.Value[error]
	hooked   latest.Value[hookResult]
	changed  latest.Signal
}

type hookResult struct {
	pair     *tls.Certificate
	err      error
	retrying bool
}

// New checks that Dir can be used, and locks it until Close.
func New(config Config) (*Delivery, error) {
	d := &Delivery{config: config}
	d.lock = disk.NewLock(d.in(lockName))
	if config.Dir == "" {
		return d, nil
	}
	if err := d.prepareDir(); err != nil {
		return nil, err
	}
	d.removeLeftovers()
	return d, nil
}

// Close releases Dir.
func (d *Delivery) Close() { _ = d.lock.Release() }

// Run delivers each certificate until ctx ends, and then returns nil.
func (d *Delivery) Run(ctx context.Context) error {
	var hooks sync.WaitGroup
	if len(d.config.Hooks) > 0 {
		hooks.Go(func() { d.keepHooked(ctx) })
	}
	d.keepWritten(ctx)
	hooks.Wait()
	return nil
}

func (d *Delivery) keepWritten(ctx context.Context) {
	var backoff retry.Counter
	var fault retry.Fault
	for ctx.Err() == nil {
		changed := d.config.Source.Changed()
		// Dir is looked at again and again, in case something empties it.
		wait := wallclock.FilePoll
		if pair := d.config.Source.Current(); pair != nil && (pair != d.written.Load() || d.config.Dir != "") {
			if err := d.write(pair); err != nil {
				if fault.Set(err) {
					d.config.Logger.Error("cannot deliver the certificate; retrying", "error", err)
				}
				d.writeErr.Store(&err)
				wait = backoff.Fail()
			} else {
				backoff, fault = retry.Counter{}, retry.Fault{}
				d.writeErr.Store(nil)
				d.written.Store(pair)
			}
			d.changed.Send()
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-time.After(wait):
		}
	}
}

func (d *Delivery) write(pair *tls.Certificate) error {
	defer disk.IfHanging(func(err error) {
		d.config.Logger.Error("cannot deliver the certificate", "error", err)
		d.writeErr.Store(&err)
		d.changed.Send()
	})()
	switch {
	case d.config.Dir != "":
		return d.writeDir(pair)
	case d.config.CertFile == "":
		return nil
	}
	// A manager serves a certificate that its store has refused so far.
	stored, err := pemfile.LoadWith(d.config.Keys, d.config.CertFile)
	if err == nil && (!slices.ContainsFunc(stored.Certificates, pair.Leaf.Equal) || len(stored.Certificates) < len(pair.Certificate)) {
		return fmt.Errorf("%s does not hold it yet", d.config.CertFile)
	}
	return err
}

// Conditions say whether the files hold the current certificate, and whether its hooks have run.
func (d *Delivery) Conditions() health.Conditions {
	pair := d.config.Source.Current()
	delivered := health.Check(health.Delivered, health.Readiness, "", nil)
	if err := d.writeErr.Load(); err != nil {
		delivered = health.Check(health.Delivered, health.Readiness, "WriteFailed", *err)
	} else if pair == nil || pair != d.written.Load() {
		delivered = health.Await(health.Delivered, health.Readiness, "Writing", errors.New("the certificate is not in its files yet"))
	}
	// Until both are done, programs have the older certificate, which a gate must know.
	if delivered.Passing = false; len(d.config.Hooks) == 0 {
		return health.Conditions{delivered}
	}
	hooks := health.Await(health.HooksRun, health.Completion, "Running", errors.New("a hook has not succeeded yet"))
	if result := d.hooked.Load(); result != nil && result.pair == pair {
		hooks = health.Check(health.HooksRun, health.Completion, "HookFailed", result.err)
		hooks.Final = result.err != nil && !result.retrying
		if failed, ok := errors.AsType[commandError](result.err); ok {
			hooks.Message, hooks.Output = strings.TrimSuffix(hooks.Message, ": "+failed.output), failed.output
		}
	}
	hooks.Passing = false
	return health.Conditions{delivered, hooks}
}

// Changed returns a channel that is closed when the conditions may next have changed, but for a new certificate.
func (d *Delivery) Changed() <-chan struct{} { return d.changed.Changed() }

// A Hook tells a program of a new certificate.
type Hook struct {
	Name string
	// Detail is never shown. A hook with another one has not run yet.
	Detail string
	// Run gets the facts as environment variables, and returns when ctx ends.
	Run func(ctx context.Context, facts []string) error
}

// errNotRunning is no failure: a program that starts later reads the new files.
var errNotRunning = errors.New("the program is not running")

func (d *Delivery) keepHooked(ctx context.Context) {
	for ctx.Err() == nil {
		changed := d.written.Changed()
		if pair := d.written.Load(); pair != nil {
			d.setHooked(hookResult{pair: pair, err: d.runHooks(ctx, pair, changed)})
		}
		latest.Await(ctx, changed)
	}
}

func (d *Delivery) setHooked(result hookResult) {
	d.hooked.Store(&result)
	d.changed.Send()
}

// runHooks stops at a hook that fails, because a later one may build on it.
// It leaves out those that the marker records as done for this pair.
func (d *Delivery) runHooks(ctx context.Context, pair *tls.Certificate, superseded <-chan struct{}) error {
	hooks, facts := d.config.Hooks, d.facts(pair)
	marks := progressMarks(hooks, facts, pair.Certificate[1:])
	done, _ := os.ReadFile(d.config.Marker)
	for i := slices.Index(marks, string(done)) + 1; i < len(hooks); i++ {
		if err := d.retryHook(ctx, hooks[i], pair, facts, superseded); err != nil {
			return err
		}
		if d.config.Marker != "" {
			// Without the marker, the hook runs once more at the next start.
			_ = disk.Writer{Volatile: true}.WriteFile(d.config.Marker, []byte(marks[i]), 0o600)
		}
	}
	return nil
}

// progressMarks returns, for each hook, a hash of the facts, the intermediates and all hooks up to that one.
func progressMarks(hooks []Hook, facts []string, intermediates [][]byte) (marks []string) {
	work := append(fmt.Appendf(nil, "%q", facts), slices.Concat(intermediates...)...)
	for _, hook := range hooks {
		work = fmt.Appendf(work, " %q %q", hook.Name, hook.Detail)
		marks = append(marks, fmt.Sprintf("%x", sha256.Sum256(work)))
	}
	return marks
}

func (d *Delivery) retryHook(ctx context.Context, hook Hook, pair *tls.Certificate, facts []string, superseded <-chan struct{}) error {
	var backoff retry.Counter
	for {
		err := d.runHook(ctx, hook, facts)
		if err == nil || ctx.Err() != nil {
			return err
		}
		if backoff.Failures() == d.config.Retries {
			d.config.Logger.Error("giving the hooks up until the next certificate or start")
			return err
		}
		d.setHooked(hookResult{pair, err, true})
		select {
		case <-time.After(backoff.Fail()):
		case <-superseded:
			return err
		case <-ctx.Done():
			return err
		}
	}
}

func (d *Delivery) runHook(ctx context.Context, hook Hook, facts []string) error {
	tryCtx, cancel := context.WithTimeoutCause(ctx, d.config.Timeout, fmt.Errorf("it did not finish in %v", d.config.Timeout))
	defer cancel()
	err, log := hook.Run(tryCtx, facts), d.config.Logger.With("hook", hook.Name)
	switch {
	case errors.Is(err, errNotRunning):
		log.Info("no process to signal", "why", err)
		return nil
	case err == nil:
		log.Info("ran the hook")
		return nil
	case ctx.Err() == nil:
		log.Warn("the hook failed", "error", err)
	}
	return fmt.Errorf("the hook %q: %w", hook.Name, err)
}

// Command runs line, as it is, in the system's shell. Logs give its name, because the line may hold a secret.
func Command(name, line string) Hook {
	return Hook{Name: name, Detail: line, Run: func(ctx context.Context, facts []string) error {
		cmd := shell(ctx, line)
		cmd.Env = append(os.Environ(), facts...)
		// Without a capture, the output goes to the null device.
		output, err := newCapture()
		if err != nil {
			return causeOf(ctx, cmd.Run())
		}
		defer output.close()
		cmd.Stdout, cmd.Stderr = output.sink, output.sink
		if err = causeOf(ctx, cmd.Run()); err == nil {
			return nil
		}
		if text := quotable(output.read()); len(text) > 0 {
			return commandError{err, string(text)}
		}
		return err
	}}
}

type commandError struct {
	error
	output string
}

func (e commandError) Error() string { return e.error.Error() + ": " + e.output }

// causeOf blames a failure on the end of ctx, if that has come.
func causeOf(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(context.Cause(ctx), err)
}

// A capture takes a command's output.
type capture struct {
	// sink stays writable for a daemon that inherits it, also after close and after the agent's exit.
	sink *os.File
	// read returns the start of the output. Call it once, after the command has ended.
	read  func() []byte
	close func()
}

const (
	// quoted is how many bytes of output an error can have.
	quoted = 1024
	// captured is more, so that keyLike knows a key that starts just before the limit.
	captured = quoted + 128
)

// keyLike matches the start of a key in PEM, in bare base64 or hexadecimal, as OpenSSL prints one, and in DER.
var keyLike = regexp.MustCompile(`-----BEGIN|[A-Za-z0-9+/]{60}|([0-9a-f]{2}:){15}|[\x00-\x06]`)

// quotable returns the start of output, up to anything that may be a key.
func quotable(output []byte) []byte {
	if found := keyLike.FindIndex(output); found != nil {
		output = output[:found[0]]
	}
	return bytes.TrimSpace(output[:min(len(output), quoted)])
}

// facts are the environment variables that a hook gets.
func (d *Delivery) facts(pair *tls.Certificate) []string {
	certFile, keyFile := d.config.CertFile, d.config.KeyFile
	if d.config.Dir != "" {
		certFile, keyFile = d.in(CertName), d.in(KeyName)
	}
	leaf := chain.Leaf(pair)
	subject, all := leaf.Subject.String(), names.Of(leaf).Alternative()
	fitting := all[:countFitting(all)]
	// An environment cannot hold the NUL that a certificate's names can.
	text := strings.NewReplacer("\x00", "?").Replace
	facts := []string{
		"CERT_NAME=" + d.config.Name, "CERT_FILE=" + certFile, "CERT_KEY_FILE=" + keyFile,
		"CERT_SUBJECT=" + text(subject[:min(len(subject), longestVariable)]), "CERT_NAMES=" + text(strings.Join(fitting, ",")),
		"CERT_SERIAL=" + leaf.SerialNumber.Text(16), fmt.Sprintf("CERT_SHA256=%x", sha256.Sum256(leaf.Raw)),
		"CERT_NOT_AFTER=" + leaf.NotAfter.UTC().Format(time.RFC3339),
	}
	if omitted := len(all) - len(fitting); omitted > 0 {
		facts = append(facts, fmt.Sprint("CERT_NAMES_OMITTED=", omitted))
	}
	return facts
}

// countFitting returns how many of the names fit in one variable.
func countFitting(names []string) int {
	length := -1
	for i, name := range names {
		length += len(",") + len(name)
		if length > longestVariable {
			return i
		}
	}
	return len(names)
}
