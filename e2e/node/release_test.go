//go:build e2e && linux

package node

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestLintian(t *testing.T) { local(t, "lintian", "--fail-on", "error,warning", only(t, deb)) }

func TestASecondBuildGivesTheSameBytes(t *testing.T) {
	const sums = "../../dist/SHA256SUMS"
	first := testfiles.Read(sums)
	for _, file := range []string{deb, rpm, archive, imageArchive} {
		testpki.Must(0, os.Remove(only(t, file)))
	}
	local(t, "sh", "-ec", "cd ../..; umask 077; export TZ=Asia/Tokyo; make dist PLATFORMS=linux/"+runtime.GOARCH+"; make image")
	if second := testfiles.Read(sums); !slices.Equal(first, second) {
		t.Errorf("the checksums were\n%s\nand now are\n%s", first, second)
	}
}

// skopeo reads the archive, as it does for a push.
func TestTheImageListsItsContentsOnEachPlatform(t *testing.T) {
	for _, arch := range []string{"amd64", "arm64"} {
		dir := t.TempDir()
		local(t, "skopeo", "--insecure-policy", "--override-arch", arch, "copy", "oci-archive:"+only(t, imageArchive), "dir:"+dir)
		var manifest struct{ Layers []struct{ Digest string } }
		testpki.Must(0, json.Unmarshal(testfiles.Read(dir+"/manifest.json"), &manifest))
		local(t, "tar", "-C", dir, "-xf", filepath.Join(dir, strings.TrimPrefix(manifest.Layers[0].Digest, "sha256:")))

		build := local(t, "go", "version", "-m", dir+"/certrotor")
		if !strings.Contains(build, "GOARCH="+arch) || !strings.Contains(build, "\tdep\tk8s.io/client-go\t") {
			t.Errorf("the program for %s is\n%s", arch, build)
		}
		sbom, licenses := string(testfiles.Read(dir+"/sbom.spdx.json")), string(testfiles.Read(dir+"/licenses/THIRD-PARTY-LICENSES"))
		for line := range strings.Lines(build) {
			fields := strings.Fields(line)
			if fields[0] == "dep" && (!strings.Contains(sbom, "pkg:golang/"+fields[1]+"@") || !strings.Contains(licenses, "==== "+fields[1]+" "+fields[2])) {
				t.Errorf("the SBOM or the licences lack %s", fields[1])
			}
		}
	}
}
