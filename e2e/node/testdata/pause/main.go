// Command pause holds a pod's namespaces open.
package main

import (
	"math"
	"time"
)

func main() { time.Sleep(math.MaxInt64) }
