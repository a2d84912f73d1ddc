package jitter_test

import (
	"crypto/x509"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/jitter"
)

// The deadline follows from the certificate alone, so it is the same in every process and every release.
func Example() {
	issued := time.Date(2030, time.June, 1, 0, 0, 0, 0, time.UTC)
	cert := &x509.Certificate{Raw: []byte("the certificate's DER"), NotBefore: issued, NotAfter: issued.AddDate(0, 0, 30)}

	window := jitter.DefaultWindow()
	start, end := window.Bounds(cert)
	fmt.Println("window:", start.Format(time.DateOnly), "to", end.Format(time.DateOnly))
	fmt.Println("due:", window.Due(cert, issued).Format(time.DateTime))
	// Output:
	// window: 2030-06-22 to 2030-06-28
	// due: 2030-06-27 20:08:02
}

func ExampleBackoff() {
	for failures := 1; failures <= 7; failures += 2 {
		const random = 0.5 // In a real program: rand.Float64()
		fmt.Println(jitter.APIBackoff().Delay(failures, random))
	}
	// Output:
	// 1.125s
	// 3.75s
	// 15s
	// 22.5s
}
