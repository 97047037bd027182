"""Messages over TCP, each after its length."""

import socket

_LENGTH_BYTES = 8
_PIECE_BYTES = 2**20


def listen(host: str, port: int) -> socket.socket:
    """On that host's address alone."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address[:2], family=family, backlog=1024)


def send_frame(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(_LENGTH_BYTES) + message)


def receive_frame(connection: socket.socket, limit: int) -> bytearray:
    """Raises an `OSError` if the connection ends first, or the message is over `limit` bytes."""
    if (size := int.from_bytes(_receive(connection, _LENGTH_BYTES))) > limit:
        raise ConnectionError("The other side speaks another protocol.")
    return _receive(connection, size)


def _receive(connection: socket.socket, size: int) -> bytearray:
    message = bytearray()
    while len(message) < size:
        if not (piece := connection.recv(min(size - len(message), _PIECE_BYTES))):
            raise ConnectionError("The other side has closed the connection.")
        message += piece
    return message
