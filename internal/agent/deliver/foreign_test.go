package deliver_test

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

type source struct{ latest.Value[tls.Certificate] }

func (s *source) Current() *tls.Certificate { return s.Load() }

func (s *source) rotate(edits ...testpki.Edit) testpki.Pair {
	pair := testpki.NewCA("ca").Leaf(edits...)
	s.Store(pair.TLS)
	return pair
}

func start(t *testing.T, config deliver.Config) (*deliver.Delivery, *source, *testrun.Log) {
	s, log := new(source), new(testrun.Log)
	config.Source, config.Logger, config.Mode = s, log.Logger(), 0o640
	d := testpki.Must(deliver.New(config))
	t.Cleanup(d.Close)
	testrun.Start(t, d.Run)
	return d, s, log
}

func TestAnotherWritersFileIsNeverReplaced(t *testing.T) {
	for _, name := range []string{deliver.CertName, deliver.KeyName} {
		dir := t.TempDir()
		testfiles.Write(filepath.Join(dir, name), []byte("theirs"))
		for range 2 {
			if _, err := deliver.New(deliver.Config{Dir: dir}); !strings.Contains(fmt.Sprint(err), name+" was written by something else; move it away") {
				t.Errorf("New gave %v", err)
			}
		}
	}
	// After a rotation, the key goes through the link where there is one.
	for rotations := range 3 {
		synctest.Test(t, func(t *testing.T) {
			dir, theirs := t.TempDir(), testpki.NewCA("theirs").Key
			d, s, _ := start(t, deliver.Config{Dir: dir})
			for range rotations {
				s.rotate()
				synctest.Wait()
			}
			testfiles.Write(filepath.Join(dir, deliver.KeyName), theirs)
			s.rotate()
			time.Sleep(time.Hour)
			named, _, refused := strings.Cut(fmt.Sprint(failure(d)), " was written by something else")
			if !refused || written(d) == nil || !bytes.Equal(testfiles.Read(named), theirs) {
				t.Fatalf("after %d rotations: %v", rotations, failure(d))
			}
			testpki.Must(0, os.Remove(named))
			time.Sleep(31 * time.Second)
			if err := written(d); err != nil || failure(d) != nil {
				t.Error(err)
			}
		})
	}
}

func written(d *deliver.Delivery) error { return d.Conditions().Err(health.Readiness) }

func failure(d *deliver.Delivery) error {
	return slices.DeleteFunc(d.Conditions(), func(c health.Condition) bool { return c.State != health.False }).Err(health.Attention)
}
