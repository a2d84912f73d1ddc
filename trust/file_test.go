package trust_test

import (
	"bytes"
	"encoding/base64"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

// fileToFile returns paths in separate folders. On Windows they have drive letters.
func fileToFile(t *testing.T) (config trust.Config, from, to string) {
	from, to = filepath.Join(t.TempDir(), "ca.crt"), filepath.Join(t.TempDir(), "kubelet ca,1.crt")
	return trust.Config{Sources: []trust.Source{trust.Source("file:" + from)}, Targets: []trust.Target{trust.Target("file:" + to)}}, from, to
}

func awaitFile(t *testing.T, path string, want []byte) {
	t.Helper()
	testrun.Await(t, path, func() bool { return bytes.Equal(testfiles.Read(path), want) })
}

func TestACleanSourceArrivesAsItIsAndAnyOtherAsCertificatesAlone(t *testing.T) {
	pair := testpki.NewCA("a")
	a, b, key := string(pair.Cert), string(ca("b")), string(pair.Key)
	keyLines := strings.Split(strings.TrimSpace(key), "\n")
	keyBody := strings.Join(keyLines[1:len(keyLines)-1], "\n") + "\n"
	for name, test := range map[string]struct {
		text  string
		clean bool
	}{
		"plain":             {a + b, true},
		"CRLF":              {strings.ReplaceAll(a+b, "\n", "\r\n"), true},
		"no final newline":  {a + strings.TrimSpace(b), true},
		"remarks":           {"# Our private CA\n" + strings.Repeat("-", 70) + "\n" + a + "\n# SHA256 Fingerprint: " + strings.Repeat("ab:", 32) + "\n" + b, true},
		"byte-order mark":   {"\ufeff" + a + b, false},
		"marks of two":      {a + "\ufeff" + b, false},
		"UTF-16":            {testpki.Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(a + b)), false},
		"joined in a line":  {strings.TrimSpace(a) + b, false},
		"indented":          {a + "  " + strings.ReplaceAll(b, "\n", "\n  "), false},
		"duplicate":         {a + b + a, false},
		"key first":         {key + a + b, false},
		"key last":          {a + b + key, false},
		"key in lower case": {a + b + strings.ReplaceAll(key, "PRIVATE KEY", "private key"), false},
		"encrypted key":     {a + b + strings.ReplaceAll(key, "PRIVATE", "ENCRYPTED PRIVATE"), false},
		"key of other kind": {a + b + strings.ReplaceAll(key, "PRIVATE KEY", "PGP PRIVATE KEY BLOCK"), false},
		"bare key":          {a + keyBody + b, false},
		"key in a remark":   {"# tls.key: " + base64.StdEncoding.EncodeToString(pair.Key) + "\n" + a + b, false},
		"key commented out": {a + b + "#" + strings.ReplaceAll(key, "\n", "\n#"), false},
		"key in hex":        {"priv:\n    " + strings.Repeat("ab:", 15) + "\n" + a + b, false},
	} {
		config, from, to := fileToFile(t)
		testfiles.Write(from, []byte(test.text))
		want := a + b
		if test.clean {
			want = test.text
		}
		if err := newSyncer(config).Once(t.Context()); err != nil || string(testfiles.Read(to)) != want {
			t.Errorf("%s: %v, and the target holds:\n%s", name, err, testfiles.Read(to))
		}
	}
}

func TestAFileMirrorsItsSourceAndIsWrittenOnlyWhenItDiffers(t *testing.T) {
	a, b := ca("a"), ca("b")
	config, from, to := fileToFile(t)
	testfiles.Write(from, a)
	testfiles.Write(to, a)
	syncer, _ := start(t, config)
	testrun.Await(t, "the first check", func() bool { return syncer.Status().Targets[0].Err == nil })
	for _, bundle := range [][]byte{slices.Concat(a, b), b} {
		testfiles.Replace(from, bundle)
		awaitFile(t, to, bundle)
	}
	testfiles.Replace(from, b, a[:200])
	testrun.Await(t, "the report", func() bool { return says(syncer.Status().Sources[0].Err, "cut short") })
	testfiles.Replace(to, a)
	awaitFile(t, to, b)
	testrun.Await(t, "three writes", func() bool { return syncer.Status().Targets[0].Changes == 3 })
	wantError(t, syncer.Once(t.Context()), "already running")
}

func TestSourcesMergeInOrderWithoutDuplicates(t *testing.T) {
	a, b, c := ca("a"), ca("b"), ca("c")
	config, first, to := fileToFile(t)
	second := first + "2"
	asURL := trust.Source("file:///" + strings.TrimPrefix(filepath.ToSlash(second), "/"))
	config.Sources = append(config.Sources, asURL, asURL)
	testfiles.Write(first, b, a)
	wantError(t, newSyncer(config).Once(t.Context()), string(asURL))
	if testfiles.Read(to) != nil {
		t.Fatal("a part of the bundle was written")
	}
	testfiles.Write(second, a, c)
	syncer, _ := start(t, config)
	awaitFile(t, to, slices.Concat(b, a, c))
	if status := syncer.Status(); len(status.Sources) != 2 || status.CAs != 3 {
		t.Errorf("%+v", status)
	}
}

func TestAFileThatCannotBeWrittenHoldsUpNoOther(t *testing.T) {
	config, from, to := fileToFile(t)
	folder := t.TempDir()
	later := filepath.Join(folder, "later", "ca.crt")
	config.Targets = slices.Insert(config.Targets, 0, trust.Target("file:"+folder), trust.Target("file:"+later))
	testfiles.Write(from, ca("a"))
	err := newSyncer(config).Once(t.Context())
	wantError(t, err, "not a regular file")
	wantError(t, err, "make its folder")
	awaitFile(t, to, testfiles.Read(from))

	syncer, _ := start(t, config)
	testrun.Await(t, "the report", func() bool { return syncer.Status().Targets[1].Failures > 0 })
	testpki.Must(0, os.Mkdir(filepath.Dir(later), 0o700))
	awaitFile(t, later, testfiles.Read(from))
}

func TestAFileKeepsItsLinkAndItsMode(t *testing.T) {
	if !disk.HasSymlinks {
		t.Skip("needs links and modes")
	}
	config, from, link := fileToFile(t)
	file := link + ".real"
	sync := func(want fs.FileMode) {
		t.Helper()
		testfiles.Write(from, ca("a"))
		testpki.Must(0, newSyncer(config).Once(t.Context()))
		if mode := testpki.Must(os.Stat(link)).Mode(); mode != want {
			t.Errorf("the mode is %v, want %v", mode, want)
		}
	}
	sync(0o644)
	testpki.Must(0, os.Rename(link, file))
	testpki.Must(0, os.Symlink(file, link))
	testpki.Must(0, os.Chmod(file, 0o640))
	sync(0o640)
	awaitFile(t, file, testfiles.Read(from))
	// Only root can give a file away.
	if os.Chown(file, -1, os.Getegid()+1) == nil {
		sync(0o644)
	}
}

// foreignFiles are what a mistyped target may hold, by the reason why it stays.
func foreignFiles() map[string][]byte {
	leaf := testpki.NewCA("theirs").Leaf()
	return map[string][]byte{
		"holds a private key": slices.Concat(ca("x"), leaf.Key), "is no CA": leaf.Cert,
		"3 CAs that the bundle lacks": slices.Concat(ca("x"), ca("y"), ca("z")), "other than CAs": []byte("root:x:0:0::/root:/bin/sh\n"),
	}
}

func TestAFileThatIsNoBundleIsNotReplaced(t *testing.T) {
	a := ca("a")
	for want, text := range foreignFiles() {
		config, from, to := fileToFile(t)
		testfiles.Write(from, a)
		testfiles.Write(to, text)
		syncer := newSyncer(config)
		wantError(t, syncer.Once(t.Context()), want)
		if !bytes.Equal(testfiles.Read(to), text) {
			t.Errorf("%s: the file was replaced", want)
		}
		for _, replaceable := range [][]byte{nil, ca("old"), a[:100], []byte("damage")} {
			testfiles.Write(to, replaceable)
			if err := syncer.Once(t.Context()); err != nil || !bytes.Equal(testfiles.Read(to), a) {
				t.Errorf("%q was not replaced: %v", replaceable, err)
			}
		}
		testfiles.Write(to, testpki.NewCA("later").Key)
		wantError(t, syncer.Once(t.Context()), "holds a private key")
	}
}
