// Package retry is how everything tries again: one loop, the back-off inside it,
// which obeys Retry-After, and a way to log a lasting fault once.
package retry

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
)

// A Loop calls a function until it succeeds. The zero Loop does so for any error, in silence.
type Loop struct {
	// Backoff defaults to [jitter.APIBackoff].
	Backoff jitter.Backoff
	// If picks the errors that are worth another try. Nil picks all.
	If func(error) bool
	// Tries, unless zero, is the most calls to make.
	Tries int
	// Log is told of an error that will be tried again, unless it is the [Same] as the one before.
	Log func(error)
}

// OnConflict repeats a read and a conditional write while other writers come first.
func OnConflict() Loop {
	return Loop{Backoff: jitter.Backoff{Min: 10 * time.Millisecond, Max: time.Second}, If: apierrors.IsConflict, Tries: 8}
}

// Briefly repeats a call every 10 ms while it fails with passing, as for a lock.
func Briefly(passing error, tries int) Loop {
	const pause = 10 * time.Millisecond
	return Loop{Backoff: jitter.Backoff{Min: pause, Max: pause}, If: func(err error) bool { return errors.Is(err, passing) }, Tries: tries}
}

// Do returns the result of the last call of try. It gives up when ctx ends, and
// does not start a wait that would outlast ctx's deadline.
func (l Loop) Do(ctx context.Context, try func() error) error {
	backoff := Counter{Backoff: l.Backoff}
	var fault Fault
	for {
		err := try()
		if err == nil || ctx.Err() != nil || l.If != nil && !l.If(err) || backoff.Failures()+1 == l.Tries {
			return err
		}
		wait := backoff.FailAfter(After(err))
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= wait {
			return err
		}
		if l.Log != nil && fault.Set(err) {
			l.Log(err)
		}
		if !wallclock.Sleep(ctx, wait) {
			return err
		}
	}
}

// For is Do for no longer than limit. Each try gets a context that ends after tryLimit at the latest.
func (l Loop) For(ctx context.Context, limit, tryLimit time.Duration, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return l.Do(ctx, func() error {
		one, cancel := context.WithTimeout(ctx, tryLimit)
		defer cancel()
		return try(one)
	})
}

// After returns the delay that the server asked for with err, up to ten minutes.
// A 429 that names none asks for a second.
func After(err error) time.Duration {
	seconds, _ := apierrors.SuggestsClientDelay(err)
	if seconds <= 0 && apierrors.IsTooManyRequests(err) {
		seconds = 1
	}
	return time.Duration(min(max(seconds, 0), 600)) * time.Second
}

// IsBusy reports whether the server, or a gateway before it, turned a call away for now: with 429 or 503.
func IsBusy(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && (status.ErrStatus.Code == http.StatusTooManyRequests || status.ErrStatus.Code == http.StatusServiceUnavailable)
}

// IsPassing reports whether err says that the API server is busy or away. If reports told of that, each
// outage would end with a write from every node.
func IsPassing(err error) bool {
	var status apierrors.APIStatus
	switch {
	case err == nil || errors.As(err, new(*tls.CertificateVerificationError)) || errors.As(err, new(*fs.PathError)):
		return false
	case errors.As(err, &status):
		code := status.Status().Code
		return code >= http.StatusInternalServerError || code == http.StatusTooManyRequests || code == http.StatusRequestTimeout || code == http.StatusGone
	}
	// A connection that breaks within an answer gives errors without a type.
	return errors.As(err, new(*url.Error)) || errors.As(err, new(*net.OpError)) || errors.Is(err, io.ErrUnexpectedEOF) ||
		slices.ContainsFunc([]string{"http2: ", "stream error: ", "reading response body", "went silent"}, func(text string) bool {
			return strings.Contains(err.Error(), text)
		})
}

// A Counter counts failures in a row, for a loop that waits for other things too.
// The zero Counter uses [jitter.APIBackoff].
type Counter struct {
	Backoff  jitter.Backoff
	failures int
}

// Fail counts a failure, and returns how long to wait.
func (c *Counter) Fail() time.Duration { return c.FailAfter(0) }

// FailAfter is Fail for a failure that came with a delay from [After], which may be zero.
//
// The wait is then that delay, and a random part that grows by half of it with each
// failure. A part that doubled would leave a rate limit unused while a backlog sleeps.
func (c *Counter) FailAfter(asked time.Duration) time.Duration {
	c.failures++
	backoff := cmp.Or(c.Backoff, jitter.APIBackoff())
	if asked <= 0 {
		return backoff.Delay(c.failures, fraction())
	}
	return max(asked, backoff.Min) + UpTo(min(asked/2*time.Duration(min(c.failures, 1000)), backoff.Max))
}

// UpTo returns a random duration from 0 up to limit.
func UpTo(limit time.Duration) time.Duration { return time.Duration(fraction() * float64(limit)) }

// fraction draws from crypto/rand, so that testing/cryptotest seeds it along with the keys.
func fraction() float64 {
	var bytes [8]byte
	_, _ = rand.Read(bytes[:]) // It never fails.
	return float64(binary.LittleEndian.Uint64(bytes[:])<<11>>11) / (1 << 53)
}

// Failures returns the number of failures since the last Reset.
func (c *Counter) Failures() int { return c.failures }

// Reset follows a success.
func (c *Counter) Reset() { c.failures = 0 }

// A Fault is the latest outcome of something that is tried again and again. The zero Fault has no error.
type Fault struct{ err error }

// Set records an outcome, which is nil for a success. It reports whether that is news, and not the [Same] as the one before.
func (f *Fault) Set(err error) (changed bool) {
	changed, f.err = !Same(err, f.err), err
	return changed
}

// IsNew is Set for a caller that logs only errors, so it is false for a success.
func (f *Fault) IsNew(err error) bool { return f.Set(err) && err != nil }

// Err returns the latest outcome.
func (f *Fault) Err() error { return f.err }

// Same reports whether two outcomes read alike, apart from what changes with each try.
func Same(a, b error) bool {
	if a == nil || b == nil {
		return a == nil && b == nil
	}
	x, y := fmt.Sprint(a), fmt.Sprint(b)
	return x == y || noise().ReplaceAllString(x, "") == noise().ReplaceAllString(y, "")
}

var noise = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(\d+\.\d+\.\d+\.\d+|\[[\da-f:.]+(%[^\]]+)?\]):\d+` + // either end of a connection
		`|\?\w+=[^\s"]*` + // a URL's query
		`|(?i:resource ?version|stream ?ID)[:= ]+"?\d+"?( \(\d+\)|, current: \d+)?` +
		`|current time \S+|0x[\da-f]{6,}`)
})
