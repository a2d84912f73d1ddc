package trust_test

import (
	"context"
	"fmt"
	"log"
	"net/http"

	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust"
)

// In a pod, keep the CAs of a ConfigMap in a file.
func Example() {
	syncer, err := trust.New(trust.Config{
		Sources: []trust.Source{"configmap:kube-system/ca-bundle/ca.crt"},
		Targets: []trust.Target{"file:/etc/kubernetes/kubelet-ca.crt"},
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := syncer.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// Follow the merged sources in the program itself.
func ExampleSyncer_Bundle() {
	syncer, err := trust.New(trust.Config{Sources: []trust.Source{"clustertrustbundle:example.com/signer", "file:/etc/ssl/extra.crt"}})
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = syncer.Run(context.Background()) }()
	for {
		changed := syncer.Changed()
		fmt.Printf("%s", syncer.Bundle())
		<-changed
	}
}

// Serve a mounted Secret, and keep the webhook's caBundle right.
func ExampleWebhook() {
	hook, err := trust.NewWebhook(trust.WebhookConfig{Dir: "/etc/webhook/tls", Targets: []trust.Target{"validatingwebhook:shop"}})
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = hook.Run(context.Background()) }()

	http.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := hook.Ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	server := &http.Server{Addr: ":8443", TLSConfig: reload.ServerConfig(hook, nil)}
	log.Fatal(server.ListenAndServeTLS("", ""))
}
