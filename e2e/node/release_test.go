//go:build e2e && linux

package node

import (
	"cmp"
	"debug/buildinfo"
	"encoding/json"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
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

		build := testpki.Must(buildinfo.ReadFile(dir + "/certrotor"))
		if !slices.Contains(build.Settings, debug.BuildSetting{Key: "GOARCH", Value: arch}) || len(build.Deps) == 0 {
			t.Errorf("the program for %s is\n%s", arch, build)
		}
		sbom, licenses := string(testfiles.Read(dir+"/sbom.spdx.json")), string(testfiles.Read(dir+"/licenses/THIRD-PARTY-LICENSES"))
		for _, module := range build.Deps {
			module = cmp.Or(module.Replace, module)
			if !strings.Contains(sbom, module.Path+"@"+url.QueryEscape(module.Version)) || !strings.Contains(licenses, "==== "+module.Path+" "+module.Version) {
				t.Errorf("the SBOM or the licences lack %s %s", module.Path, module.Version)
			}
		}
	}
}
