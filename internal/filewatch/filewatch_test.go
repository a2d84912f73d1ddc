package filewatch_test

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// eventsOnly is a poll so slow that only a file event can pass a test.
const eventsOnly = time.Hour

// A reader reads a file at each wake-up.
type reader struct {
	wakeups atomic.Int32
	content atomic.Pointer[string]
}

func follow(t *testing.T, poll time.Duration, path string) *reader {
	r := new(reader)
	testrun.Start(t, func(ctx context.Context) error {
		for range filewatch.Wakeups(ctx, poll, path) {
			r.content.Store(new(string(testfiles.Read(path))))
			r.wakeups.Add(1)
		}
		return nil
	})
	testrun.Await(t, "the first wake-up", func() bool { return r.wakeups.Load() > 0 })
	return r
}

// seesEach changes the file at dir/tls/ca.crt several times.
func seesEach(t *testing.T, change func(dir string, content []byte)) {
	t.Parallel()
	dir := t.TempDir()
	r := follow(t, eventsOnly, filepath.Join(dir, "tls", "ca.crt"))
	for i := range 5 {
		content := strconv.Itoa(i)
		change(dir, []byte(content))
		testrun.Await(t, "change "+content, func() bool { return *r.content.Load() == content })
	}
}

func TestEventsCoverEachWayToChangeAFile(t *testing.T) {
	in := filepath.Join
	folder := func(path string) string { return testpki.Must(path, os.MkdirAll(path, 0o700)) }
	link := func(target, path string) { testpki.Must(0, disk.Writer{Volatile: true}.Symlink(target, path)) }
	changes := map[string]func(string, []byte){
		"in place": func(dir string, text []byte) { testfiles.Write(in(dir, "tls/ca.crt"), text) },
		"rename":   func(dir string, text []byte) { testfiles.Replace(in(folder(in(dir, "tls")), "ca.crt"), text) },
		"mount": func(dir string, text []byte) {
			for _, step := range [][]byte{nil, nil, text} {
				testfiles.Mount(folder(in(dir, "tls")), map[string][]byte{"ca.crt": step})
			}
		},
	}
	if disk.HasSymlinks {
		changes["folder made again"] = func(dir string, text []byte) {
			testpki.Must(0, os.RemoveAll(in(dir, "tls")))
			testfiles.Write(in(dir, "tls/ca.crt"), text)
		}
		changes["link to the folder"] = func(dir string, text []byte) {
			testfiles.Write(in(dir, string(text), "ca.crt"), text)
			link(in(dir, string(text)), in(dir, "tls"))
		}
		changes["behind a link"] = func(dir string, text []byte) {
			if testfiles.Replace(in(folder(in(dir, "archive")), "real.crt"), text); text[0] == '0' {
				link("../archive/real.crt", in(folder(in(dir, "tls")), "ca.crt"))
			}
		}
		changes["hard link"] = func(dir string, text []byte) {
			if testfiles.Write(in(dir, "other/ca.crt"), text); text[0] == '0' {
				testpki.Must(0, os.Link(in(dir, "other/ca.crt"), in(folder(in(dir, "tls")), "ca.crt")))
			}
		}
		changes["after a loop of links"] = func(dir string, text []byte) {
			link("ca.crt", in(folder(in(dir, "tls")), "ca.crt"))
			time.Sleep(100 * time.Millisecond)
			testfiles.Replace(in(dir, "tls/ca.crt"), text)
		}
	}
	for name, change := range changes {
		t.Run(name, func(t *testing.T) { seesEach(t, change) })
	}
}

func TestOnlyThePollWakesAReaderOfAnUnchangedFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ca.crt")
	testfiles.Write(path)
	idle, polling := follow(t, eventsOnly, path), follow(t, 100*time.Millisecond, path)
	testfiles.Write(path+".log", []byte("a busy neighbour"))
	testrun.Await(t, "polls", func() bool { return polling.wakeups.Load() > 4 })
	if wakeups := idle.wakeups.Load(); wakeups != 1 {
		t.Errorf("%d wake-ups", wakeups)
	}
}

func TestAWriterThatNeverPausesDoesNotStarveTheReader(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ca.crt")
	r := follow(t, eventsOnly, path)
	testrun.Await(t, "wake-ups", func() bool { testfiles.Write(path, []byte("busy")); return r.wakeups.Load() > 2 })
}
