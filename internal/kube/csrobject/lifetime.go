package csrobject

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// WrongLifetime is the reason of a denial whose message has a [LifetimeAdvice].
const WrongLifetime = "WrongLifetime"

// Agents of every release read these words in a denial, so they must not change.
const lifetimeLimit = "expirationSeconds of at most "

// LifetimeAdvice tells a requester the longest lifetime that it may ask for.
func LifetimeAdvice(limit time.Duration) string {
	return fmt.Sprint("ask for an ", lifetimeLimit, min(int64(limit/time.Second), math.MaxInt32))
}

// LifetimeLimit returns the limit that a denial names, or zero.
func LifetimeLimit(reason, message string) time.Duration {
	var seconds int32
	if _, rest, found := strings.Cut(message, lifetimeLimit); found && reason == WrongLifetime {
		_, _ = fmt.Sscanf(rest, "%d", &seconds)
	}
	return time.Duration(seconds) * time.Second
}
