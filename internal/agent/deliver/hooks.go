package deliver

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/retry"
)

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
	if d.config.Marker != "" {
		disk.RemoveLeftovers(d.config.Marker)
	}
	for ctx.Err() == nil {
		changed := d.written.Changed()
		if c := d.written.Load(); c != nil {
			d.setHooked(hookResult{content: c, err: d.runHooks(ctx, c, changed)})
		}
		latest.Await(ctx, changed)
	}
}

func (d *Delivery) setHooked(result hookResult) {
	d.hooked.Store(&result)
	d.changed.Send()
}

// runHooks stops at a hook that fails, because a later one may build on it.
// It leaves out those that the marker records as done for this content.
func (d *Delivery) runHooks(ctx context.Context, c *content, superseded <-chan struct{}) error {
	hooks, facts := d.config.Hooks, d.facts(c.pair)
	marks := progressMarks(hooks, facts, slices.Concat(slices.Concat(c.pair.Certificate[1:]...), c.cas, []byte(c.password)))
	done, _ := os.ReadFile(d.config.Marker)
	for i := slices.Index(marks, string(done)) + 1; i < len(hooks); i++ {
		if err := d.retryHook(ctx, hooks[i], c, facts, superseded); err != nil {
			return err
		}
		if d.config.Marker != "" {
			// Without the marker, the hook runs once more at the next start.
			_ = disk.Writer{Volatile: true}.WriteFile(d.config.Marker, []byte(marks[i]), 0o600)
		}
	}
	return nil
}

// progressMarks returns, for each hook, a hash of the facts, the rest of the content and all hooks up to that one.
func progressMarks(hooks []Hook, facts []string, rest []byte) (marks []string) {
	work := append(fmt.Appendf(nil, "%q", facts), rest...)
	for _, hook := range hooks {
		work = fmt.Appendf(work, " %q %q", hook.Name, hook.Detail)
		marks = append(marks, fmt.Sprintf("%x", sha256.Sum256(work)))
	}
	return marks
}

func (d *Delivery) retryHook(ctx context.Context, hook Hook, c *content, facts []string, superseded <-chan struct{}) error {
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
		d.setHooked(hookResult{c, err, true})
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
	if d.config.Dir != "" && d.config.CAs != nil {
		facts = append(facts, "CERT_CA_FILE="+d.in(CAName))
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
