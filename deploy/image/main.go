// Command image writes an OCI layout with one image for each folder that
// deploy/dist has filled. It is a module of its own, so that importers of
// certrotor do not depend on its libraries.
//
//	image VERSION LAYOUT FOLDER...
package main

import (
	"archive/tar"
	"bytes"
	"debug/buildinfo"
	"fmt"
	"io"
	"log"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

func main() {
	if len(os.Args) < 4 {
		log.Fatal("usage: image VERSION LAYOUT FOLDER...")
	}
	if err := write(os.Args[1], os.Args[2], os.Args[3:]); err != nil {
		log.Fatal(err)
	}
}

func write(version, dir string, folders []string) error {
	seconds, err := strconv.ParseInt(os.Getenv("SOURCE_DATE_EPOCH"), 10, 64)
	if err != nil {
		return fmt.Errorf("SOURCE_DATE_EPOCH: %w", err)
	}
	tag := strings.ReplaceAll(version, "+", "-")
	var index v1.ImageIndex = empty.Index
	for _, folder := range folders {
		image, platform, err := imageOf(folder, version, time.Unix(seconds, 0).UTC())
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: platform}})
	}
	out, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	return out.AppendIndex(index, layout.WithAnnotations(map[string]string{
		"org.opencontainers.image.ref.name": tag,
		"io.containerd.image.name":          "localhost/certrotor:" + tag,
	}))
}

// imageOf also leaves the SBOM in folder.
func imageOf(folder, version string, committed time.Time) (v1.Image, *v1.Platform, error) {
	info, err := buildinfo.ReadFile(filepath.Join(folder, "certrotor"))
	if err != nil {
		return nil, nil, err
	}
	settings := map[string]string{}
	for _, setting := range info.Settings {
		settings[setting.Key] = setting.Value
	}
	info.Main.Version = "v" + version
	if err := writeSBOM(folder, info, committed); err != nil {
		return nil, nil, err
	}
	layer, err := layerOf(folder, committed)
	if err != nil {
		return nil, nil, err
	}
	config := &v1.ConfigFile{
		OS: settings["GOOS"], Architecture: settings["GOARCH"], Created: v1.Time{Time: committed}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{User: "65532:65532", Entrypoint: []string{"/certrotor"}, Labels: map[string]string{
			"org.opencontainers.image.title":    "certrotor",
			"org.opencontainers.image.version":  version,
			"org.opencontainers.image.revision": settings["vcs.revision"],
			"org.opencontainers.image.licenses": "Apache-2.0",
		}},
	}
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), config)
	if err != nil {
		return nil, nil, err
	}
	image, err = mutate.AppendLayers(image, layer)
	return image, config.Platform(), err
}

func layerOf(folder string, committed time.Time) (v1.Layer, error) {
	var archive bytes.Buffer
	files := tar.NewWriter(&archive)
	for _, file := range []tar.Header{
		{Name: "certrotor", Mode: 0o755},
		{Name: "licenses/LICENSE", Mode: 0o644},
		{Name: "licenses/THIRD-PARTY-LICENSES", Mode: 0o644},
		{Name: sbomName, Mode: 0o644},
	} {
		data, err := os.ReadFile(filepath.Join(folder, path.Base(file.Name)))
		if err != nil {
			return nil, err
		}
		file.Size, file.ModTime = int64(len(data)), committed
		if err := files.WriteHeader(&file); err != nil {
			return nil, err
		}
		if _, err := files.Write(data); err != nil {
			return nil, err
		}
	}
	if err := files.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
}
