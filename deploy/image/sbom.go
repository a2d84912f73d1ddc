package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"time"
)

const sbomName = "sbom.spdx.json"

// These types are the part of SPDX 2.3 that a list of modules needs.
type document struct {
	ID            string         `json:"SPDXID"`
	Version       string         `json:"spdxVersion"`
	DataLicense   string         `json:"dataLicense"`
	Name          string         `json:"name"`
	Namespace     string         `json:"documentNamespace"`
	Creation      creation       `json:"creationInfo"`
	Packages      []module       `json:"packages"`
	Relationships []relationship `json:"relationships"`
}

type creation struct {
	Created  time.Time `json:"created"`
	Creators []string  `json:"creators"`
}

type module struct {
	ID            string      `json:"SPDXID"`
	Name          string      `json:"name"`
	Version       string      `json:"versionInfo"`
	Download      string      `json:"downloadLocation"`
	FilesAnalyzed bool        `json:"filesAnalyzed"`
	References    []reference `json:"externalRefs"`
}

type reference struct {
	Category string `json:"referenceCategory"`
	Type     string `json:"referenceType"`
	Locator  string `json:"referenceLocator"`
}

type relationship struct {
	From string `json:"spdxElementId"`
	Type string `json:"relationshipType"`
	To   string `json:"relatedSpdxElement"`
}

// writeSBOM lists the modules that the linker recorded in the binary.
func writeSBOM(folder string, info *debug.BuildInfo, committed time.Time) error {
	doc := document{
		ID: "SPDXRef-DOCUMENT", Version: "SPDX-2.3", DataLicense: "CC0-1.0", Name: filepath.Base(folder),
		Namespace: "https://" + info.Main.Path + "/spdx/" + filepath.Base(folder),
		Creation:  creation{committed, []string{"Tool: certrotor-image"}},
	}
	standardLibrary := &debug.Module{Path: "stdlib", Version: strings.TrimPrefix(info.GoVersion, "go")}
	for i, m := range append([]*debug.Module{&info.Main, standardLibrary}, info.Deps...) {
		m = cmp.Or(m.Replace, m)
		id := fmt.Sprint("SPDXRef-Module-", i)
		purl := reference{"PACKAGE-MANAGER", "purl", "pkg:golang/" + m.Path + "@" + url.QueryEscape(m.Version)}
		doc.Packages = append(doc.Packages, module{ID: id, Name: m.Path, Version: m.Version, Download: "NOASSERTION", References: []reference{purl}})
		link := relationship{doc.Packages[0].ID, "DEPENDS_ON", id}
		if i == 0 {
			link = relationship{doc.ID, "DESCRIBES", id}
		}
		doc.Relationships = append(doc.Relationships, link)
	}
	data, err := json.MarshalIndent(doc, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(folder, sbomName), data, 0o644)
}
