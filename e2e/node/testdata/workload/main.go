// Command workload serves HTTP. Given URLs, it asks each ten times a second instead, and prints each result.
package main

import (
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	if len(os.Args) == 1 {
		serve()
		return
	}
	client := http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	for range time.Tick(100 * time.Millisecond) {
		for _, url := range os.Args[1:] {
			if response, err := client.Get(url); err != nil {
				fmt.Println("failed", time.Now().Format(time.TimeOnly), err)
			} else {
				_ = response.Body.Close()
				fmt.Println("ok")
			}
		}
	}
}

// serve goes on for a while after SIGTERM, as a server behind a Service must.
func serve() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() { panic(http.ListenAndServe(":8080", http.NotFoundHandler())) }()
	fmt.Println("serving")
	<-stop
	time.Sleep(5 * time.Second)
}
