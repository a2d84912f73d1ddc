// Package chance has the random numbers behind back-offs and time-outs. They
// come from crypto/rand, so that testing/cryptotest seeds them along with the keys.
package chance

import (
	cryptorand "crypto/rand"
	"encoding/binary"
	"math/rand/v2"
	"time"
)

// Fraction returns a number from 0 up to 1.
func Fraction() float64 { return rand.New(source{}).Float64() }

// UpTo returns a duration from 0 up to limit.
func UpTo(limit time.Duration) time.Duration { return time.Duration(Fraction() * float64(limit)) }

type source struct{}

func (source) Uint64() uint64 {
	var bytes [8]byte
	_, _ = cryptorand.Read(bytes[:]) // It never fails.
	return binary.LittleEndian.Uint64(bytes[:])
}
