package keys_test

import (
	"fmt"
	"log"

	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/keys/tpm"
)

// A Provider's key lives in a device, which may be away.
func Example() {
	var provider keys.Provider = tpm.Device{Path: "/no/such/tpm"}
	key, err := provider.Generate()
	if err != nil {
		fmt.Println("no key, so a manager would try again")
		return
	}
	log.Print(keys.Check(key))
	// Output: no key, so a manager would try again
}
