package reload_test

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/reload"
)

func TestAPairIsJudgedByItsWholeChain(t *testing.T) {
	root, file := testpki.NewCA("root"), filepath.Join(t.TempDir(), "pair.pem")
	write := func(from, to time.Duration) time.Time {
		intermediate := root.Intermediate("intermediate", testpki.Valid(from, to))
		leaf := intermediate.Leaf()
		testfiles.Replace(file, leaf.Cert, intermediate.Cert, leaf.Key)
		return intermediate.TLS.Leaf.NotAfter
	}
	end := write(-time.Hour, time.Hour)
	var log testrun.Log
	keys := testpki.Must(reload.NewKeyPair(reload.KeyPairConfig{CertFile: file, Logger: log.Logger()}))
	testrun.Start(t, keys.Run)
	write(-2*time.Hour, -time.Hour)
	testrun.Await(t, "the refusal of an expired intermediate", func() bool { return log.Count("expired at") == 1 })
	write(time.Hour, 2*time.Hour)
	testrun.Await(t, "the refusal of a future one", func() bool { return log.Count("not valid until") == 1 })
	if status := keys.Status(); status.Loads != 1 || !status.NotAfter.Equal(end) {
		t.Errorf("%+v, want the expiry %v", status, end)
	}
}
