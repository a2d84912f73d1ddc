//go:build windows

package deliver_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

func TestAFolderThatOthersCanChangeIsRefused(t *testing.T) {
	dir := t.TempDir()
	testfiles.GrantEveryone(dir, "FA")
	if _, err := deliver.New(deliver.Config{Dir: dir}); !errors.Is(err, disk.ErrExposed) || len(testpki.Must(os.ReadDir(dir))) > 0 {
		t.Errorf("New gave %v", err)
	}
}

func TestAFolderOfRelease70e382dIsKept(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{".certrotor.lock", deliver.CertName, deliver.KeyName} {
		testfiles.Write(filepath.Join(dir, name), []byte(name))
	}
	for range 2 {
		synctest.Test(t, func(t *testing.T) {
			_, s, _ := start(t, deliver.Config{Dir: dir})
			pair := s.rotate()
			synctest.Wait()
			if got := testpki.Must(pemfile.LoadPair(dir+`\tls.crt`, dir+`\tls.key`)); !got.Leaf.Equal(pair.TLS.Leaf) {
				t.Error("not delivered")
			}
		})
	}
}

func TestAFailureQuotesTheOutputIfThereIsATemporaryFolder(t *testing.T) {
	temp := t.TempDir()
	for folder, want := range map[string]string{temp: "exit status 3: said", temp + `\missing`: "exit status 3"} {
		t.Setenv("TMP", folder)
		if err := deliver.Command("exec", "echo said& exit 3").Run(t.Context(), nil); fmt.Sprint(err) != want {
			t.Errorf("got %q, want %q", err, want)
		}
	}
	if left := testpki.Must(os.ReadDir(temp)); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

// The test runs itself as the daemon.
func TestAHooksDaemonCanWriteAfterTheHook(t *testing.T) {
	if dir := os.Getenv("TEST_AS_DAEMON"); dir != "" {
		testrun.Await(t, "the hook's end", func() bool { return testfiles.Read(dir+`\go`) != nil })
		_, err := fmt.Println("a line for the log")
		testfiles.Replace(dir+`\result`, fmt.Append(nil, err))
		return
	}
	dir := t.TempDir()
	line := fmt.Sprintf(`start /b %s -test.run=%s`, testpki.Must(os.Executable()), t.Name())
	testpki.Must(0, deliver.Command("exec", line).Run(t.Context(), []string{"TEST_AS_DAEMON=" + dir}))
	testfiles.Write(dir+`\go`, []byte("go"))
	testrun.Await(t, "the daemon", func() bool { return testfiles.Read(dir+`\result`) != nil })
	if got := string(testfiles.Read(dir + `\result`)); got != "<nil>" {
		t.Error(got)
	}
}
