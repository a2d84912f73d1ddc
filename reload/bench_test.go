package reload_test

import (
	"log/slog"
	"path/filepath"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/reload"
)

// BenchmarkSecretSwap times a change of a mounted Secret until it is in use.
func BenchmarkSecretSwap(b *testing.B) {
	ca, dir := testpki.NewCA("ca"), b.TempDir()
	testfiles.MountTLS(dir, ca.Leaf(), ca)
	keys := testpki.Must(reload.NewKeyPair(reload.KeyPairConfig{
		CertFile: filepath.Join(dir, "tls.crt"), KeyFile: filepath.Join(dir, "tls.key"), Logger: slog.New(slog.DiscardHandler),
	}))
	testrun.Start(b, keys.Run)
	var slowest time.Duration
	for b.Loop() {
		pair, changed, start := ca.Leaf(), keys.Changed(), time.Now()
		testfiles.MountTLS(dir, pair, ca)
		<-changed
		slowest = max(slowest, time.Since(start))
	}
	b.ReportMetric(slowest.Seconds()*1000, "slowest-ms")
}
