package store_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/certrotor/certrotor/store"
)

// One writer saves, and any number of readers look on.
func Example() {
	dir, err := os.MkdirTemp("", "pki")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	config := store.Config{Dir: dir, Prefix: "my-agent"}

	files, err := store.Open(config)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = files.Close() }()
	// A Manager does this, with files as its Store.
	if err := files.Save(store.Entry{Pair: newPair().TLS}); err != nil {
		log.Fatal(err)
	}

	state, err := store.Read(config)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(filepath.Base(config.CurrentPath()), state.Current.Pair.Leaf.DNSNames)
	// Output: my-agent-current.pem [localhost]
}
