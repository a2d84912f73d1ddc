# From the repository's root: docker build -f deploy/Dockerfile -t certrotor .
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags='-s -w' -o /certrotor ./cmd/certrotor

# There is no shell in the image, so --exec needs another base.
FROM scratch
COPY --from=build /certrotor /certrotor
USER 65532:65532
ENTRYPOINT ["/certrotor"]
