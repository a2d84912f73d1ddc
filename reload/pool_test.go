package reload_test

import (
	"bytes"
	"path/filepath"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/reload"
)

func TestPoolNeverLosesACAToDamage(t *testing.T) {
	a, b, file := testpki.NewCA("a"), testpki.NewCA("b"), filepath.Join(t.TempDir(), "ca.crt")
	both := a.Pool()
	both.AddCert(b.TLS.Leaf)
	testfiles.Write(file, []byte("\ufeff"), a.Cert, b.Key, b.Cert)
	var log testrun.Log
	pool := testpki.Must(reload.NewPool(reload.PoolConfig{File: file, Logger: log.Logger()}))
	testrun.Start(t, pool.Run)
	held := testpki.Must(pool.Wait(t.Context()))
	if !held.Equal(both) {
		t.Fatal("the pool does not hold both CAs")
	}
	for _, damaged := range [][]byte{b.Cert[:200], b.Cert[40:], bytes.Replace(b.Cert, []byte("MII"), []byte("M*I"), 1)} {
		testfiles.Replace(file, damaged, a.Cert)
		testrun.Await(t, "the report", func() bool { return pool.Status().Err != nil })
		testfiles.Replace(file, b.Cert, a.Cert, a.Cert)
		testrun.Await(t, "the recovery", func() bool { return pool.Status().Err == nil })
	}
	if status := pool.Status(); pool.Current() != held || status.Loads != 1 || log.Count("keeping the last good CA pool") != 3 {
		t.Errorf("the pool did not stay: %+v", status)
	}
}

func TestPoolRefusesOnlyAFileWhoseCAsHaveAllExpired(t *testing.T) {
	a, expired := testpki.NewCA("a"), testpki.NewCA("expired", testpki.Valid(-2*time.Hour, -time.Hour))
	file := filepath.Join(t.TempDir(), "ca.crt")
	testfiles.Write(file, a.Cert, expired.Cert)
	var log testrun.Log
	pool := testpki.Must(reload.NewPool(reload.PoolConfig{File: file, Logger: log.Logger()}))
	held := pool.Current()
	testrun.Start(t, pool.Run)
	testfiles.Replace(file, expired.Cert)
	testrun.Await(t, "the report", func() bool { return log.Count("the last CA expired") == 1 })
	if held == nil || pool.Current() != held {
		t.Error("the pool did not stay")
	}
}

func TestNewPoolRefusesWhatCannotComeRight(t *testing.T) {
	der := filepath.Join(t.TempDir(), "ca.der")
	testfiles.Write(der, testpki.NewCA("ca").TLS.Leaf.Raw)
	for _, file := range []string{"", der} {
		if _, err := reload.NewPool(reload.PoolConfig{File: file}); err == nil {
			t.Errorf("%q was accepted", file)
		}
	}
}

func TestPoolNamesARootThatGoRefusesOnce(t *testing.T) {
	a, b, odd, file := testpki.NewCA("a"), testpki.NewCA("b"), testpki.OddRoot("odd"), filepath.Join(t.TempDir(), "ca.crt")
	testfiles.Write(file, odd, a.Cert)
	var log testrun.Log
	pool := testpki.Must(reload.NewPool(reload.PoolConfig{File: file, Logger: log.Logger()}))
	testrun.Start(t, pool.Run)
	testfiles.Replace(file, odd, b.Cert)
	testrun.Await(t, "the other CA", func() bool { return pool.Current().Equal(b.Pool()) })
	if log.Count("CN=odd") != 1 || pool.Status().Failures != 0 {
		t.Errorf("%d reports: %+v", log.Count("CN=odd"), pool.Status())
	}
}
